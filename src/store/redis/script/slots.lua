-- The meter of concurrency rules. A take is in the name of `holder`, and "renew" extends its lease.

local pack, unpack = struct.pack, struct.unpack

return function(op, call, place, state, now)
  local LEASE, HINT = 10e6, 1e6
  local _, tokens, room, ceiling, holder = unpack('<ddddd', call, place)
  local others, used_by_others, held, lease_end = {}, 0, 0, 0
  for lease = 9, #(state or ''), 24 do
    local id, count, ends = unpack('<ddd', state, lease)
    if ends > now and id == holder then
      held, lease_end = count, math.min(ends, now + LEASE)
    elseif ends > now then
      others[#others + 1] = pack('<ddd', id, count, math.min(ends, now + LEASE))
      used_by_others = used_by_others + count
    end
  end
  local used = used_by_others + held
  local fits, has_changed = used <= room, state and now < unpack('<d', state)
  if (op == 'take' and used <= ceiling) or (op == 'renew' and held + tokens > 0) then
    held, lease_end, has_changed = held + tokens, now + LEASE, true
  elseif op == 'refund' and held > 0 then
    held, has_changed = math.max(held - tokens, 0), true
  end
  used = used_by_others + held
  local own = held > 0 and pack('<ddd', holder, held, lease_end) or ''
  local retry_after, reset_after = fits and 0 or HINT, used > 0 and HINT or 0
  local outcome = pack('<dddddd', now, used, retry_after, reset_after, holder, held)
  return fits, outcome, has_changed and pack('<d', now) .. table.concat(others) .. own, LEASE
end
