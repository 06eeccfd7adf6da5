-- The rarer changes to a log. Each takes back the pages that it needs, and returns new entries.

local WRAP = 2 ^ 52
local pack, unpack = struct.pack, struct.unpack
local gather = import('pages').gather
local edits = {}

local function lower(entries, by_time, by_tokens)
  local parts = {}
  for place = 1, #entries, 16 do
    local time, total = unpack('<dd', entries, place)
    parts[#parts + 1] = pack('<dd', time - by_time, (total - by_tokens) % WRAP)
  end
  return table.concat(parts)
end

function edits.move_back(key, id, entries, step)
  return lower(gather(key, id, entries), step, 0)
end

-- Keeps the last entry of each slice.
function edits.merge(key, id, entries, slice)
  entries = gather(key, id, entries)
  local kept, slice_end = {}, -math.huge
  for place = 1, #entries, 16 do
    local time = unpack('<d', entries, place)
    kept[time < slice_end and #kept or #kept + 1] = entries:sub(place, place + 15)
    slice_end = time - time % slice + slice
  end
  return table.concat(kept)
end

-- Takes the tokens out of the first entry that is no older than they are. It also returns by how
-- many the entries have grown. An entry that is left empty goes, unless it is the only one.
function edits.refund(key, id, log, tokens, receipt)
  local taken_at = unpack('<d', receipt)
  if taken_at <= log.cutoff then
    return log.entries, 0
  end
  local entries = gather(key, id, log.entries, taken_at)
  local place = #entries - 15
  while place > 1 and unpack('<d', entries, place - 16) >= taken_at do
    place = place - 16
  end
  local before = place > 1 and unpack('<d', entries, place - 8) or log.expired
  local held = (unpack('<d', entries, place + 8) - before) % WRAP
  local dropped = (tokens >= held and #entries > 16) and 1 or 0
  local later = lower(entries:sub(place + 16 * dropped), 0, math.min(tokens, held))
  return entries:sub(1, place - 1) .. later, -dropped
end

-- `owed` starts with `count` pairs of an age and tokens. It returns the same as a refund does.
function edits.insert(key, id, log, count, owed)
  local times, tokens_at = {}, {}
  local function add(time, tokens)
    if tokens_at[time] then
      tokens_at[time] = tokens_at[time] + tokens
    elseif tokens > 0 then
      times[#times + 1], tokens_at[time] = time, tokens
    end
  end
  local entries, before = gather(key, id, log.entries), log.expired
  for place = 1, #entries, 16 do
    local time, total = unpack('<dd', entries, place)
    add(time, (total - before) % WRAP)
    before = total
  end
  for place = 1, 16 * count, 16 do
    local age, tokens = unpack('<dd', owed, place)
    add(log.now - age, tokens)
  end
  table.sort(times)
  local parts, total = {}, log.expired
  for nth, time in ipairs(times) do
    total = (total + tokens_at[time]) % WRAP
    parts[nth] = pack('<dd', time, total)
  end
  return table.concat(parts), #times - #entries / 16
end

return edits
