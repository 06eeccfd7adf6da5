-- src/algorithm, once more: each meter here follows the file of the same name, and a differential
-- test holds them equal. script.rs packs the request and reads the reply.
--
-- Format 1: a key is a hash. A rule's id is the field for its state, and a log's older entries are
-- in the field of that id and "+". Values are little-endian doubles, whole and below 2^53.
-- An override's text is in the field "rate". It keeps the key for ages, and "until" is then the
-- time in milliseconds at which the key would have expired.

local floor, min, max, fmod = math.floor, math.min, math.max, math.fmod
local pack, unpack = struct.pack, struct.unpack
local RESET, PROBE, OVERRIDE = 1, 2, 3
local OWE, TAKE, HOLD, RENEW, REFUND = 1, 2, 3, 4, 5
local EXACT, LONGEST, DAY = 2 ^ 53, 2 ^ 60, 86400e6

local request = ARGV[1]
local action, is_given, now, cursor = unpack('<BBd', request)
if action == PROBE then
  -- First, since a full server refuses only a script that has not yet written.
  redis.call('HSET', KEYS[1], '', '')
  -- A user who may not do one of these finds out at the start, and leaves no key.
  local expiry = redis.pcall('PEXPIRE', KEYS[1], 1)
  redis.call('DEL', KEYS[1])
  return type(expiry) == 'table' and expiry or ''
end
local function server_time()
  local time = redis.call('TIME')
  return time[1] * 1e6 + time[2]
end
local function keep_override(key, text, ms_left)
  redis.call('HSET', key, 'rate', text, 'until', floor(server_time() / 1000) + ms_left)
  redis.call('PEXPIRE', key, '30000000000000')
end
local function ms_left(key, is_overridden)
  if is_overridden then
    return redis.call('HGET', key, 'until') - floor(server_time() / 1000)
  end
  return redis.call('PTTL', key)
end

local overrides, is_out_of_date = {}, false
for nth, key in ipairs(KEYS) do
  overrides[nth] = redis.call('HGET', key, 'rate') or ''
  is_out_of_date = is_out_of_date or overrides[nth] ~= (ARGV[1 + nth] or overrides[nth])
end
if action == RESET then
  for nth, key in ipairs(KEYS) do
    redis.call('DEL', key)
    if overrides[nth] ~= '' then
      keep_override(key, overrides[nth], 0)
    end
  end
  return ''
elseif action == OVERRIDE then
  local left = ms_left(KEYS[1], overrides[1] ~= '')
  if ARGV[2] ~= '' then
    keep_override(KEYS[1], ARGV[2], left)
  elseif is_out_of_date then
    redis.call('HSET', KEYS[1], 'rate', '')
    redis.call('PEXPIRE', KEYS[1], string.format('%d', max(left, 0)))
  end
  return ''
elseif is_out_of_date then
  return overrides
end
if is_given == 0 then
  now = server_time()
end

-- The quotient and remainder of (a * b + c) / d, however large the product.
local function divide(a, b, c, d)
  local sum = a * b + c
  if sum < EXACT then
    local rest = fmod(sum, d)
    return (sum - rest) / d, rest
  end
  local rest, part = fmod(c, d), fmod(b, d)
  local quotient, whole = (c - rest) / d, (b - part) / d
  while a > 0 do
    if a % 2 == 1 then
      if rest >= d - part then
        quotient, rest = quotient + whole + 1, rest - (d - part)
      else
        quotient, rest = quotient + whole, rest + part
      end
    end
    if part >= d - part then
      whole, part = 2 * whole + 1, part - (d - part)
    else
      whole, part = 2 * whole, 2 * part
    end
    a = floor(a / 2)
  end
  return quotient, rest
end

-- How far `time` is into a span that counts from the epoch.
local function into(time, span)
  local rest = fmod(time, span)
  return rest < 0 and rest + span or rest
end

-- A meter takes a rule and its stored state, brings that up to now, and returns: the tokens used,
-- time_to(level), change(tokens, receipt) which takes or refunds and returns the tokens then used,
-- and finish() which returns the three words of a mark, how long to keep the state, and the state.

local function bucket(kind, span, state, rate, period)
  local used, credit, refunded = 0, 0, 0
  local function drain(whole, part)
    if part >= period - credit then
      used, credit = used - whole - 1, part - (period - credit)
    else
      used, credit = used - whole, credit + part
    end
    if used <= 0 then
      used, credit = 0, 0
    end
  end
  if state then
    local at
    at, used, credit, refunded = unpack('<dddd', state)
    credit = credit < period and credit or 0
    drain(divide(max(now - at, 0), rate, 0, period))
  end
  local function time_to(level)
    local wait, rest = divide(used - level - 1, period, period - credit, rate)
    return min(rest > 0 and wait + 1 or wait, LONGEST)
  end
  return used, time_to, function(tokens, at, used_then, credit_then, refunded_then)
    if not at then
      used = used + tokens
      return used
    end
    local whole, part = tokens, 0
    local not_refunded = used_then - (refunded - refunded_then) % 2 ^ 52
    if not_refunded > tokens then
      whole, part = not_refunded, -credit_then
    end
    local gone, gone_part = divide(max(now - at, 0), rate, 0, period)
    whole, part = whole - gone, part - gone_part
    while part < 0 do
      whole, part = whole - 1, part + period
    end
    if whole >= tokens then
      drain(tokens, 0)
    elseif whole >= 0 then
      drain(whole, part)
    end
    refunded = (refunded + tokens) % 2 ^ 52
    return used
  end, function()
    return used, credit, refunded, 0, pack('<dddd', now, used, credit, refunded)
  end
end

local function window(kind, span, state)
  local start, stop, used = 0, 0, 0
  if state then
    start, stop, used = unpack('<ddd', state)
    used = now < stop and used or 0
  end
  if now >= start and now < stop then
    -- It is still the same window.
  elseif kind == 9 then -- A hit counter.
    start, stop = now, now + (used > 0 and stop - start or span)
  elseif kind == 8 then -- Calendar months, numbered from January 1970.
    local function start_of(month)
      -- Years that begin in March end with their leap day.
      local year, since_march = 1970 + floor((month - 2) / 12), (month - 2) % 12
      local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
      return (365 * year + leap_days + floor((153 * since_march + 2) / 5) - 719468) * DAY
    end
    local months, month = span / 2629746e6, floor(now / 2629746e6) + 1
    while start_of(month) > now do
      month = month - 1
    end
    start, stop = start_of(month - month % months), start_of(month - month % months + months)
  else
    local first_monday = (kind == 7 and span % (7 * DAY) == 0) and 4 * DAY or 0
    start = now - into(now - first_monday, span)
    stop = start + span
  end
  return used, function()
    return stop - now
  end, function(tokens, at)
    if not at then
      used = min(used + tokens, 1e15 + 1)
    elseif at >= start then
      used = max(used - tokens, 0)
    end
    return used
  end, function()
    return used, 0, 0, stop - now, pack('<ddd', start, stop, used)
  end
end

local function weighted(kind, span, state)
  local start, current, previous = now - into(now, span), 0, 0
  if state then
    local then_start, then_current, then_previous = unpack('<ddd', state)
    if now - then_start < span then
      current, previous = then_current, then_previous
    elseif now - then_start < 2 * span then
      previous = then_current
    end
  end
  local left, slack = start + span - now, kind == 10 and span - 1 or 0
  local function used()
    return current + divide(previous, left, span - 1 - slack, span)
  end
  return used(), function(level)
    if level >= current then
      return left - divide(level - current, span, slack, previous)
    end
    return left + span - divide(level, span, slack, current)
  end, function(tokens, at)
    if not at then
      current = current + tokens
    elseif at >= start then
      current = max(current - tokens, 0)
    elseif at >= start - span then
      previous = max(previous - tokens, 0)
    end
    return used()
  end, function()
    return current, previous, left, left + span, pack('<ddd', start, current, previous)
  end
end

-- The older entries, 16 bytes each, are read only when the first of them is not enough, which the
-- state repeats, and are written only if they change.
local function log(kind, span, state, key, field)
  local WRAP, slices = 2 ^ 52, kind == 1 and 1000 or 60
  local newest, total, expired, merging, first_at, first_total = now - span, 0, 0, 0, EXACT, 0
  if state then
    newest, total, expired, merging, first_at, first_total = unpack('<dddddd', state)
  end
  local stored = first_at == EXACT and ''
  local older = stored
  local function read()
    stored = stored or redis.call('HGET', key, field) or ''
    older = older or stored
  end
  -- The first entry whose time is past `time`, or after which at most `level` tokens came.
  local function search(time, level)
    read()
    local low, high = 0, #older / 16
    while low < high do
      local middle = floor((low + high) / 2)
      local at, sum = unpack('<dd', older, 16 * middle + 1)
      if at > time or (total - sum) % WRAP <= level then
        high = middle
      else
        low = middle + 1
      end
    end
    return 16 * low + 1
  end
  -- Lowers the times and totals of the entries from `from` on.
  local function lower(from, step, tokens)
    read()
    local parts = { older:sub(1, from - 1) }
    for place = from, #older, 16 do
      local at, sum = unpack('<dd', older, place)
      parts[#parts + 1] = pack('<dd', at - step, (sum - tokens) % WRAP)
    end
    older = table.concat(parts)
  end
  if now < newest then
    lower(1, newest - now, 0)
    newest, first_at = now, first_at - (older == '' and 0 or newest - now)
  end
  if newest <= now - span then
    expired, merging, older = total, 0, ''
  elseif first_at <= now - span then
    local live = search(now - span, -1)
    expired, older = unpack('<d', older, live - 8), older:sub(live)
  end
  return (total - expired) % WRAP, function(level)
    if level == 0 then
      return newest + span - now
    elseif not older and (total - first_total) % WRAP <= level then
      return first_at + span - now
    end
    local place = search(EXACT, level)
    return (place < #older and unpack('<d', older, place) or newest) + span - now
  end, function(tokens, at)
    if not at then
      local slice = math.ceil(span / slices)
      if now - newest > merging * into(now, slice) and total ~= expired then
        read()
        older = older .. pack('<dd', newest, total)
      end
      newest, total = now, (total + tokens) % WRAP
      if older and #older / 16 >= slices + floor(slices / 8) then
        local kept, slice_end = {}, -EXACT
        for place = 1, #older, 16 do
          local time = unpack('<d', older, place)
          kept[time < slice_end and #kept or #kept + 1] = older:sub(place, place + 15)
          slice_end = time - into(time, slice) + slice
        end
        older, merging = table.concat(kept), 1
      end
    elseif at > now - span then
      local holder = search(at - 1, -1)
      local before = holder > 1 and unpack('<d', older, holder - 8) or expired
      tokens = min(tokens, ((holder < #older and unpack('<d', older, holder + 8) or total) - before) % WRAP)
      lower(holder, 0, tokens)
      total = (total - tokens) % WRAP
      while older ~= '' and unpack('<d', older, #older - 7) == total do
        newest, older = unpack('<d', older, #older - 15), older:sub(1, -17)
      end
    end
    return (total - expired) % WRAP
  end, function()
    if older == '' then
      first_at, first_total = EXACT, 0
    elseif older then
      first_at, first_total = unpack('<dd', older)
    end
    local oldest_goes = total == expired and 0 or min(first_at, newest) + span - now
    state = pack('<dddddd', newest, total, expired, merging, first_at, first_total)
    return oldest_goes, 0, 0, 0, state, older ~= stored and older
  end
end

-- Its `change` takes the operation, and its leases run on the server's clock.
local function slots(state, holder)
  local LEASE, time = 10e6, is_given == 0 and now or server_time()
  local others, used, held, lease_end = {}, 0, 0, 0
  for place = 9, #(state or ''), 24 do
    local id, count, ends = unpack('<ddd', state, place)
    if ends > time and id == holder then
      used, held, lease_end = used + count, count, ends
    elseif ends > time then
      used, others[#others + 1] = used + count, pack('<ddd', id, count, min(ends, time + LEASE))
    end
  end
  return used, function()
    return 1e6
  end, function(count, op)
    count = op == REFUND and -min(count, held) or count
    held, lease_end = held + count, op == REFUND and lease_end or time + LEASE
    return used + count
  end, function()
    others[#others + 1] = held > 0 and pack('<ddd', holder, held, lease_end) or nil
    return holder or 0, 0, 0, LEASE, pack('<d', now) .. table.concat(others)
  end
end

-- Check everything before writing anything, since an error does not undo earlier writes.
local layers, all_fit = {}, true
while cursor <= #request do
  local nth_key, kind, op, id, tokens, limit, span, rate, period, at, mark1, mark2, mark3
  nth_key, kind, op, id, tokens, limit, span, rate, period, cursor = unpack('<HBBc8ddddd', request, cursor)
  if op >= HOLD then
    at, mark1, mark2, mark3, cursor = unpack('<dddd', request, cursor)
  end
  local key = KEYS[nth_key]
  local stored, used, time_to, change, finish = redis.call('HGET', key, id)
  if kind <= 2 then
    used, time_to, change, finish = log(kind, span, stored, key, id .. '+')
  elseif kind == 11 then
    used, time_to, change, finish = slots(stored, mark1)
    at = op
  else
    local meter = (kind == 5 or kind == 6) and bucket or (kind == 3 or kind == 10) and weighted or window
    used, time_to, change, finish = meter(kind, span, stored, rate, period)
  end
  local room = limit > 0 and limit - tokens or -1
  all_fit = all_fit and used <= room
  layers[#layers + 1] = function(is_alone)
    local fits, delay = used <= room, 0
    local retry_after = fits and 0 or room < 0 and -1 or time_to(room)
    local changed = stored and now < unpack('<d', stored)
    local takes = (op == TAKE or op == HOLD) and (all_fit or (kind == 9 and is_alone))
    if tokens > 0 and (takes or (op == OWE and used <= 1e15)) then
      delay = (takes and kind == 6 and used > 0) and time_to(0) or 0
      used, changed = change(tokens, at), true
    elseif op >= RENEW and used > 0 then
      used, changed = change(tokens, at, mark1, mark2, mark3), true
    end
    local reset_after = used > 0 and time_to(0) or 0
    local word1, word2, word3, keep_for, state, older = finish()
    if changed then
      if older then
        redis.call('HSET', key, id, state, id .. '+', older)
      else
        redis.call('HSET', key, id, state)
      end
      -- The margin spares a busy key most of these writes. A caller's clock may stand still.
      local keep_ms = floor(max(keep_for, reset_after) / 1000) + 1 + is_given * 60000
      local override = overrides[nth_key]
      if ms_left(key, override ~= '') >= keep_ms then
        -- It lasts long enough.
      elseif override == '' then
        redis.call('PEXPIRE', key, string.format('%d', keep_ms + 500))
      else
        keep_override(key, override, keep_ms + 500)
      end
    end
    return pack('<dddddddd', max(limit - used, 0), retry_after, reset_after, delay, now, word1, word2, word3)
  end
end
for nth, layer in ipairs(layers) do
  layers[nth] = layer(#layers == 1)
end
return table.concat(layers)
