-- What can be done to a key as a whole. Each action is given the key, its override, the server's
-- time and its own part of the call, and returns whether the call goes on.

local keys = {}

local function write_override(key, text, expiry_ms)
  redis.call('HSET', key, 'rate', text, 'until', expiry_ms)
  redis.call('PEXPIRE', key, '30000000000000')
end

-- The backfills that are still remembered, by machine.
local function read_backfills(key, now)
  local stored, backfills = redis.call('HGET', key, 'backfills') or '', {}
  for place = 1, #stored, 24 do
    local source, number, ends = struct.unpack('<ddd', stored, place)
    backfills[source] = ends > now and { number = number, ends = ends } or nil
  end
  return backfills
end

local function write_backfills(key, override, now, backfills)
  local parts, last_end = {}, now
  for source, backfill in pairs(backfills) do
    parts[#parts + 1] = struct.pack('<ddd', source, backfill.number, backfill.ends)
    last_end = math.max(last_end, backfill.ends)
  end
  if #parts > 0 then
    redis.call('HSET', key, 'backfills', table.concat(parts))
    import('keep')(key, override, now, last_end - now)
  end
end

-- Empty text ends the override.
function keys.override(key, override, now, text)
  local now_ms = math.floor(now / 1000)
  local expiry_ms = override ~= '' and redis.call('HGET', key, 'until')
    or now_ms + redis.call('PTTL', key)
  if text ~= '' then
    write_override(key, text, expiry_ms)
  elseif override ~= '' then
    redis.call('HSET', key, 'rate', '')
    redis.call('PEXPIRE', key, string.format('%d', math.max(expiry_ms - now_ms, 0)))
  end
  return true
end

function keys.reset(key, override, now)
  local backfills = read_backfills(key, now)
  redis.call('DEL', key)
  if override ~= '' then
    write_override(key, override, math.floor(now / 1000))
  end
  write_backfills(key, override, now, backfills)
  return true
end

-- Notes a backfill's number. The call goes on to its reset and its tokens only if that is new.
function keys.backfill(key, override, now, numbers)
  local source, number, lasts = struct.unpack('<ddd', numbers)
  local backfills = read_backfills(key, now)
  if backfills[source] and backfills[source].number >= number then
    return false
  end
  backfills[source] = { number = number, ends = now + lasts }
  write_backfills(key, override, now, backfills)
  return true
end

function keys.probe(key)
  -- This is the first write, since a full server refuses only a script that has not yet written.
  redis.call('HSET', key, '', '')
  -- A user who lacks either of these two commands leaves no key, and then gets the error.
  redis.pcall('PEXPIRE', key, 1)
  redis.call('DEL', key)
  redis.call('PEXPIRE', key, 1)
  return true
end

-- This one is no action. It is the reply to a call that went by the wrong override.
function keys.list_overrides()
  local overrides = {}
  for nth, key in ipairs(KEYS) do
    overrides[nth] = redis.call('HGET', key, 'rate') or ''
  end
  return overrides
end

return keys
