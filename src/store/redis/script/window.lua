-- The meter of fixed windows, calendar quotas and hit counters.

local pack, unpack = struct.pack, struct.unpack

-- The start and end of the window that holds `now`.
local function bounds(alignment, span, now)
  local DAY, MONTH, floor = 86400e6, 2629746e6, math.floor
  if alignment ~= 'months' then
    local first_monday = (alignment == 'calendar' and span % (7 * DAY) == 0) and 4 * DAY or 0
    local start = now - (now - first_monday) % span
    return start, start + span
  end
  -- Months are numbered from January 1970. Years that begin in March end with their leap day.
  local function start_of(month)
    local year, since_march = 1970 + floor((month - 2) / 12), (month - 2) % 12
    local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    return (365 * year + leap_days + floor((153 * since_march + 2) / 5) - 719468) * DAY
  end
  local months, month = span / MONTH, floor(now / MONTH) + 1
  while start_of(month) > now do
    month = month - 1
  end
  return start_of(month - month % months), start_of(month - month % months + months)
end

return function(op, call, place, state, now)
  local MOST_USED = 1e15 + 1
  local span, tokens, room, ceiling, alignment, receipt = unpack('<dddds', call, place)
  local start, stop, used = now, now, 0
  if state then
    start, stop, used = unpack('<ddd', state)
    used = now < stop and used or 0
  end
  local has_changed = now < start
  if now < start or now >= stop then
    if alignment == 'first hit' then
      start, stop = now, now + (used > 0 and stop - start or span)
    else
      start, stop = bounds(alignment, span, now)
    end
  end
  local fits, left = used <= room, stop - now
  if op == 'take' and used <= ceiling then
    used, has_changed = math.min(used + tokens, MOST_USED), true
  elseif op == 'refund' and used > 0 and unpack('<d', call, receipt) >= start then
    used, has_changed = math.max(used - tokens, 0), true
  end
  local outcome = pack('<dddd', now, used, fits and 0 or left, used > 0 and left or 0)
  return fits, outcome, has_changed and pack('<ddd', start, stop, used), left
end
