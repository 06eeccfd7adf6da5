-- Makes a key last for `duration` from any moment in the server's current half second. A busy key
-- then has its expiry written only once in each.
return function(key, override, server_time, duration)
  local HALF_SECOND = 500
  local ms, now_ms = duration / 1000 + 1 + HALF_SECOND, (server_time or 0) / 1000
  local enough = ms - (server_time and now_ms % HALF_SECOND or HALF_SECOND)
  if override == '' then
    if redis.call('PTTL', key) < enough then
      redis.call('PEXPIRE', key, string.format('%d', ms))
    end
  elseif redis.call('HGET', key, 'until') - now_ms < enough then
    redis.call('HSET', key, 'until', math.floor(now_ms + ms))
  end
end
