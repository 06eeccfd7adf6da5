-- The rarer changes to a log. Each takes entries with no marker among those that it has to change,
-- and returns new ones. `expired` is the total before the first entry.
local function log_edits()
  local WRAP = 2 ^ 52
  local edits = {}

  function edits.lower(entries, by_time, by_tokens)
    local parts = {}
    for place = 1, #entries, 16 do
      local time, total = unpack('<dd', entries, place)
      parts[#parts + 1] = pack('<dd', time - by_time, (total - by_tokens) % WRAP)
    end
    return table.concat(parts)
  end

  -- The tokens come out of the first entry that is no older than they are.
  function edits.refund(entries, expired, taken_at, tokens)
    local place = #entries - 15
    while place > 1 and unpack('<d', entries, place - 16) >= taken_at do
      place = place - 16
    end
    local before = place > 1 and unpack('<d', entries, place - 8) or expired
    local held = (unpack('<d', entries, place + 8) - before) % WRAP
    local is_dropped = tokens >= held and #entries > 16
    local later = entries:sub(is_dropped and place + 16 or place)
    return entries:sub(1, place - 1) .. edits.lower(later, 0, math.min(tokens, held))
  end

  -- `owed` is pairs of an age and tokens.
  function edits.insert(entries, expired, owed, now)
    local times, tokens_at = {}, {}
    local function add(time, tokens)
      if tokens > 0 then
        times[#times + 1] = not tokens_at[time] and time or nil
        tokens_at[time] = (tokens_at[time] or 0) + tokens
      end
    end
    local before = expired
    for place = 1, #entries, 16 do
      local time, total = unpack('<dd', entries, place)
      add(time, (total - before) % WRAP)
      before = total
    end
    for place = 1, #owed, 16 do
      local age, tokens = unpack('<dd', owed, place)
      add(now - age, tokens)
    end
    table.sort(times)
    local parts, total = {}, expired
    for nth, time in ipairs(times) do
      total = (total + tokens_at[time]) % WRAP
      parts[nth] = pack('<dd', time, total)
    end
    return table.concat(parts)
  end

  -- Keeps the last entry of each slice. The newest takes no part.
  function edits.merge(entries, slice)
    local kept, slice_end = {}, -math.huge
    for place = 1, #entries - 16, 16 do
      local time = unpack('<d', entries, place)
      kept[time < slice_end and #kept or #kept + 1] = entries:sub(place, place + 15)
      slice_end = time - time % slice + slice
    end
    return table.concat(kept) .. entries:sub(-16)
  end

  return edits
end

-- The meter of a log. It may also return other fields and values to write. With `is_flat` it puts
-- nothing in pages.
local function log(op, order, head, now, key, id, is_flat)
  local WRAP, FIRST_ENTRY, MOST_BYTES_IN_HEAD = 2 ^ 52, 49, 17 * 16
  local span, tokens, room, ceiling, slice, most_entries, details = unpack('<dddddd', order)
  local cutoff, entries, from = now - span, head, FIRST_ENTRY
  local newest, total, expired, merging, _, count, oldest, oldest_total = cutoff, 0
  if head then
    newest, total, expired, merging, _, count, oldest, oldest_total = unpack('<dddddddd', head)
  end

  local has_changed = now < newest
  if has_changed then
    entries = log_edits().lower(pages_of(key, id).gather(head:sub(from)), newest - now, 0)
    from, oldest, newest = 1, oldest - (newest - now), now
  end

  if newest <= cutoff then
    -- An empty log has one entry, with no tokens.
    entries, from, count, expired, merging = pack('<dd', newest, total), 1, 1, total, 0
  else
    while oldest <= cutoff do
      from, count, expired = from + 16, count - 1, oldest_total
      oldest, oldest_total = unpack('<dd', entries, from)
      -- Only a marker reads as a time in the future.
      if oldest > now then
        local turned, skipped = pages_of(key, id).turn(entries:sub(from), cutoff)
        entries, from, count = turned, 1, count - skipped
        oldest, oldest_total = unpack('<dd', entries)
      end
    end
  end

  local used, retry_after = (total - expired) % WRAP, 0
  if used > room and (total - oldest_total) % WRAP <= room then
    retry_after = oldest - cutoff
  elseif used > room then
    retry_after = pages_of(key, id).find(entries:sub(from), function(_, its_total)
      return (total - its_total) % WRAP <= room
    end) - cutoff
  end

  local older
  if op == 'take' and used <= ceiling then
    local is_new_entry = used > 0 and now - newest > merging * (now % slice)
    older, count = entries:sub(from, is_new_entry and -1 or -17), is_new_entry and count + 1 or count
    newest, total, oldest = now, (total + tokens) % WRAP, count > 1 and oldest or now
  elseif op == 'refund' and used > 0 or op == 'insert' and used <= ceiling then
    local taken_at = op == 'refund' and unpack('<d', order, details)
    if op == 'insert' or taken_at > cutoff then
      local gathered = pages_of(key, id).gather(entries:sub(from), taken_at)
      entries = taken_at and log_edits().refund(gathered, expired, taken_at, tokens)
        or log_edits().insert(gathered, expired, order:sub(details), now)
      older, count = entries:sub(1, -17), count + (#entries - #gathered) / 16
      oldest, newest, total = unpack('<d', entries), unpack('<dd', entries, #entries - 15)
    end
  end

  used = (total - expired) % WRAP
  local reset_after, oldest_expires_in = used > 0 and newest - cutoff or 0, used > 0 and oldest - cutoff or 0
  local outcome = pack('<ddddd', now, used, retry_after, reset_after, oldest_expires_in)
  if not older and not has_changed then
    return retry_after == 0, outcome
  end
  older = older or entries:sub(from, -17)

  local writes
  if count > most_entries then
    older = log_edits().merge(pages_of(key, id).gather(older .. pack('<dd', newest, total)), slice):sub(1, -17)
    count, merging = #older / 16 + 1, 1
  end
  if #older > MOST_BYTES_IN_HEAD and not is_flat then
    older, writes = pages_of(key, id).spill(older .. pack('<dd', newest, total))
    older = older:sub(1, -17)
  end
  head = pack('<ddddddc0dd', newest, total, expired, merging, 2 ^ 53, count, older, newest, total)
  return retry_after == 0, outcome, head, reset_after, writes
end

