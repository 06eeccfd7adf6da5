-- The script is src/algorithm once more, and differential tests hold the two equal. script.rs packs
-- its calls and reads its replies. It also makes each other file of this folder a module, which
-- `import` runs.
--
-- FORMAT 2
--
-- A key is a hash. Numbers are little-endian doubles, whole and below 2^53, and times are in
-- microseconds.
--
--   field          value
--   <rule id>      The rule's state. For a log that is its head, and for any other kind it is the
--                  words that src/algorithm keeps.
--   <rule id>/<n>  A page: six entries of a long log. <n> is one byte.
--   <rule id>+     The entries of a flat log, all but the newest.
--   rate           The override's text, if there is one. Such a key is kept for ages.
--   until          With an override, when the key would have expired, in decimal milliseconds.
--   backfills      For each machine: its name, its last backfill's number, and when that may go.
--
-- A log's entry is 16 bytes: a time, and a running total of tokens that wraps at 2^52. A head is
--
--   newest entry | total expired | 1 if merging | 2^53 | number of entries | entries, oldest first
--
-- A long log keeps only its two ends in the head, so that a call costs the same at any length. A
-- marker of an entry's size stands for the pages between them, and is never first or last:
--
--   "~~pages~" | first page (2 bytes) | number of pages (2) | size of the ring they go round (4)
--
-- Format 1 differs only in that it has no backfills, and its logs are flat, with the state
--
--   newest entry | total expired | 1 if merging | first entry of <rule id>+, or else 2^53 and 0
--
-- So a release of format 1 can share these keys. It takes a head for a flat log whose tokens all
-- came with the newest entry, which never admits too much. A log that such a release has written
-- stays flat for a span and a minute, so that this happens to no token twice. A seventh number in
-- its state says until when.
--
-- METERS
--
-- A meter applies one operation to one rule's state, and writes nothing. It reads its numbers from
-- a place in the call, and the first four are the same for every meter:
--
--   span     The rule's span.
--   tokens   How many to take or to refund.
--   room     The tokens fit if no more than this many are in use.
--   ceiling  A take spends them if no more than this many are in use. A debt has a high ceiling.
--
-- It returns whether the tokens fit, and the outcome: the time, the tokens in use afterwards, the
-- waits until they fit and until none are in use, and then numbers of its own. If the state has
-- changed, it also returns the new one, and for how long the key must now be kept.
--
-- COST
--
-- Redis runs this text from the top for every command. Each function that it makes, each local that
-- one captures, and each byte of a new string takes time. So this file has only what a usual call
-- needs, and it calls kinds and operations by strings, which cost nothing.

-- The meter of a log. It gives no time to keep the key if that has been seen to, and it may return,
-- last, a list of further fields and values to write. With `is_flat` it makes no pages.
local function log(op, call, place, head, now, key, id, is_given, is_flat)
  local WRAP, HALF_SECOND, FIRST_ENTRY, TWO_PAGES = 2 ^ 52, 500e3, 49, 12 * 16
  local pack, unpack = struct.pack, struct.unpack
  local span, tokens, room, ceiling, slice, most_entries, details = unpack('<dddddd', call, place)

  -- The live entries are `entries` from byte `from` on, which spares copying them.
  local cutoff, entries, from = now - span, head, FIRST_ENTRY
  local newest, total, expired, merging, _, count, oldest, oldest_total = cutoff, 0
  if head then
    newest, total, expired, merging, _, count, oldest, oldest_total = unpack('<dddddddd', head)
  end
  local has_moved = now < newest
  if has_moved then
    entries = import('edits').move_back(key, id, head:sub(from), newest - now)
    from, oldest, newest = 1, oldest - (newest - now), now
  end

  if newest <= cutoff then
    entries, from, count, expired, merging, oldest = '', 1, 0, total, 0, now
  end
  while oldest <= cutoff do
    from, count, expired = from + 16, count - 1, oldest_total
    oldest, oldest_total = unpack('<dd', entries, from)
    -- Only a marker reads as a time in the future.
    if oldest > now then
      entries, count = import('next_page')(key, id, entries, from, count, cutoff)
      from, oldest, oldest_total = 1, unpack('<dd', entries)
    end
  end

  local used, retry_after = (total - expired) % WRAP, 0
  if used > room then
    local function frees_enough(_, its_total)
      return (total - its_total) % WRAP <= room
    end
    local last_to_go = frees_enough(oldest, oldest_total) and oldest
      or import('pages').find(key, id, entries:sub(from), frees_enough)
    retry_after = last_to_go - cutoff
  end

  -- If the log changes, `older` is all of its entries but the newest.
  local older, is_kept = has_moved and entries:sub(from, -17), false
  if op == 'take' and used <= ceiling then
    -- An earlier write in this half second of the server's has kept the key for long enough.
    is_kept = now - newest < now % HALF_SECOND and used > 0
      and not (is_given or has_moved or is_flat)
    if count == 0 or used > 0 and now - newest > merging * (now % slice) then
      older, count = entries:sub(from), count + 1
    else
      older = entries:sub(from, -17)
    end
    newest, total, oldest = now, (total + tokens) % WRAP, count > 1 and oldest or now
  elseif op == 'refund' and used > 0 or op == 'insert' and used <= ceiling then
    local live = { entries = entries:sub(from), expired = expired, now = now, cutoff = cutoff }
    local edited, added = import('edits')[op](key, id, live, tokens, call:sub(details))
    older, count = edited:sub(1, -17), count + added
    oldest, newest, total = unpack('<d', edited), unpack('<dd', edited, #edited - 15)
  end

  used = (total - expired) % WRAP
  local reset_after = used > 0 and newest - cutoff or 0
  local oldest_expires_in = used > 0 and oldest - cutoff or 0
  local outcome = pack('<ddddd', now, used, retry_after, reset_after, oldest_expires_in)
  if not older then
    return retry_after == 0, outcome
  end

  local pages
  if count > most_entries then
    older = import('edits').merge(key, id, older, slice)
    count, merging = #older / 16 + 1, 1
  end
  if #older > TWO_PAGES and not is_flat then
    older, pages = import('new_pages')(key, id, older)
  end
  head = pack('<ddddddc0dd', newest, total, expired, merging, 2 ^ 53, count, older, newest, total)
  return retry_after == 0, outcome, head, not is_kept and reset_after, pages
end

-- It is read once, and only if a call needs it.
local server_time

-- Runs a call's steps from `place` on, and returns their outcomes and whether all fit. Each state
-- is written only on the way back from the later steps, since nothing would undo a write. If a
-- key's override is not the one that the call went by, it returns just the overrides of KEYS.
local function run(call, place, all_fit, only_peeks, last_key, override)
  local SHORTEST_HEAD, MARGIN_FOR_A_GIVEN_TIME = 64, 60e6
  local nth_key, expected_override, is_joint, time, meter, op, id, length, numbers =
    struct.unpack('<I4sBdssc8I4', call, place)
  local key, is_given, next_place = KEYS[nth_key], time < 2 ^ 53, numbers + length

  if key ~= last_key then
    override = redis.call('HGET', key, 'rate') or ''
    if override ~= expected_override and expected_override ~= '*' then
      return import('keys').list_overrides()
    end
  end
  if not server_time and (not is_given or override ~= '') then
    local clock = redis.call('TIME')
    server_time = clock[1] * 1e6 + clock[2]
  end
  if meter == 'key' then
    local details = call:sub(numbers, next_place - 1)
    local goes_on = import('keys')[op](key, override, server_time, details)
    return goes_on and next_place <= #call and run(call, next_place, true) or '', true
  end

  local state, step = redis.call('HGET', key, id), log
  if meter ~= 'log' then
    step = import(meter)
  elseif state and #state < SHORTEST_HEAD then
    step = import('flat')(log)
  end
  local now = is_given and time or server_time
  local fits, outcomes, new_state, keep_for, pages =
    step(only_peeks and 'peek' or op, call, numbers, state, now, key, id, is_given)
  all_fit = all_fit and fits

  if next_place <= #call then
    local later
    later, all_fit = run(call, next_place, all_fit, only_peeks, key, override)
    if all_fit == nil then
      return later
    end
    outcomes = outcomes .. later
  end

  if not all_fit and is_joint == 1 and not only_peeks then
    -- Nothing is taken, so the outcomes have to be found again without the tokens.
    return place == 1 and run(call, 1, true, true) or '', false
  elseif pages then
    redis.call('HSET', key, id, new_state, unpack(pages))
  elseif new_state then
    redis.call('HSET', key, id, new_state)
  end
  if new_state and keep_for then
    -- A caller's clock may stand still while the server's runs on.
    local margin = is_given and MARGIN_FOR_A_GIVEN_TIME or 0
    import('keep')(key, override, server_time, keep_for + margin)
  end
  return outcomes, all_fit
end

if #ARGV == 1 then
  return (run(ARGV[1], 1, true))
end
-- One call's error must not hide that the others have been applied.
local replies = {}
for nth = 1, #ARGV do
  local is_ok, reply = pcall(run, ARGV[nth], 1, true)
  replies[nth] = is_ok and reply or { err = type(reply) == 'table' and reply.err or reply }
end
return replies
