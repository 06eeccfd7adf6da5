-- The meter of weighted counters. Rounding may drop up to `slack` / `span` of a token.

local pack, unpack = struct.pack, struct.unpack
local divide = import('divide')

return function(op, call, place, state, now)
  local span, tokens, room, ceiling, slack, receipt = unpack('<ddddd', call, place)
  local start, current, previous, has_changed = now - now % span, 0, 0, false
  if state then
    local saved_start, saved_current, saved_previous = unpack('<ddd', state)
    if now - saved_start < span then
      current, previous, has_changed = saved_current, saved_previous, now < saved_start
    elseif now - saved_start < 2 * span then
      previous = saved_current
    end
  end
  local left = start + span - now

  local function in_use()
    return current + divide(previous, left, span - 1 - slack, span)
  end

  local function time_to(level)
    if level >= current then
      return left - divide(level - current, span, slack, previous)
    end
    return left + span - divide(level, span, slack, current)
  end

  local used = in_use()
  local fits = used <= room
  local retry_after = fits and 0 or time_to(room)
  if op == 'take' and used <= ceiling then
    current, used, has_changed = current + tokens, used + tokens, true
  elseif op == 'refund' and used > 0 then
    local taken_at = unpack('<d', call, receipt)
    if taken_at >= start then
      current = math.max(current - tokens, 0)
    elseif taken_at >= start - span then
      previous = math.max(previous - tokens, 0)
    end
    used, has_changed = in_use(), true
  end
  local reset_after = used > 0 and time_to(0) or 0
  local outcome = pack('<ddddddd', now, used, retry_after, reset_after, current, previous, left)
  return fits, outcome, has_changed and pack('<ddd', start, current, previous), left + span
end
