-- Makes the meter of a log into one for a flat log, as format 1 has it.

local pack, unpack, spread = struct.pack, struct.unpack, unpack
local FORMAT_1_BYTES, FIRST_ENTRY, NO_ENTRY, MINUTE = 48, 49, 2 ^ 53, 60e6
local NO_OLDER = pack('<dd', NO_ENTRY, 0)

local function count_of(head)
  return (#head - FORMAT_1_BYTES) / 16
end

return function(log)
  return function(op, call, place, state, now, key, id, is_given)
    local span = unpack('<d', call, place)
    local newest, _, _, _, first_time = unpack('<ddddd', state)
    local flat_until = #state == FORMAT_1_BYTES and now + span + MINUTE or unpack('<d', state, 49)
    local is_flat = now < flat_until

    local function step(older)
      local head = state:sub(1, 40) .. pack('<d', #older / 16 + 1) .. older .. state:sub(1, 16)
      return log(op, call, place, head, now, key, id, is_given, is_flat)
    end

    local function state_of(head)
      local first = count_of(head) > 1 and head:sub(FIRST_ENTRY, FIRST_ENTRY + 15) or NO_OLDER
      return head:sub(1, 32) .. first .. pack('<d', flat_until)
    end

    -- Most calls on a busy log neither add an entry nor lose one, and the first entry is enough.
    local has_older, only_ends_matter = first_time ~= NO_ENTRY, op == 'take' or op == 'peek'
    if is_flat and has_older and only_ends_matter and first_time > now - span and newest <= now then
      local fits, outcome, head, keep_for = step(state:sub(33, 48))
      if fits and (not head or count_of(head) == 2) then
        return fits, outcome, head and state_of(head), keep_for
      end
    end

    local older = has_older and redis.call('HGET', key, id .. '+') or ''
    local fits, outcome, head, keep_for, pages = step(older)
    if not head then
      return fits, outcome
    elseif is_flat then
      return fits, outcome, state_of(head), keep_for, { id .. '+', head:sub(FIRST_ENTRY, -17) }
    end
    return fits, outcome, head, keep_for, { id .. '+', '', spread(pages or {}) }
  end
end
