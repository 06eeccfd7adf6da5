-- The meter of token and leaky buckets. They get `rate` tokens back in each `period`.

local pack, unpack = struct.pack, struct.unpack
local divide = import('divide')

return function(op, call, place, state, now)
  local WRAP, LONGEST = 2 ^ 52, 2 ^ 60
  local _, tokens, room, ceiling, rate, period, is_leaky, receipt = unpack('<ddddddd', call, place)
  local saved_at, used, credit, refunded = now, 0, 0, 0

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

  local function time_to(level)
    if used <= level then
      return 0
    end
    local wait, rest = divide(used - level - 1, period, period - credit, rate)
    return math.min(rest > 0 and wait + 1 or wait, LONGEST)
  end

  if state then
    saved_at, used, credit, refunded = unpack('<dddd', state)
    credit = credit < period and credit or 0
    drain(divide(math.max(now - saved_at, 0), rate, 0, period))
  end
  local retry_after, delay, has_changed = time_to(room), 0, now < saved_at
  if op == 'take' and used <= ceiling then
    delay = is_leaky == 1 and time_to(0) or 0
    used, has_changed = used + tokens, true
  elseif op == 'refund' and used > 0 then
    local taken_at, used_then, credit_then, refunded_then = unpack('<dddd', call, receipt)
    local whole, part = used_then - (refunded - refunded_then) % WRAP, -credit_then
    if whole <= tokens then
      whole, part = tokens, 0
    end
    local gone, gone_part = divide(math.max(now - taken_at, 0), rate, 0, period)
    whole, part = whole - gone, part - gone_part
    while part < 0 do
      whole, part = whole - 1, part + period
    end
    if whole >= 0 then
      drain(math.min(whole, tokens), whole < tokens and part or 0)
    end
    refunded, has_changed = (refunded + tokens) % WRAP, true
  end
  local reset_after = time_to(0)
  local outcome = pack('<ddddddd', now, used, retry_after, reset_after, credit, refunded, delay)
  state = has_changed and pack('<dddd', now, used, credit, refunded)
  return retry_after == 0, outcome, state, reset_after
end
