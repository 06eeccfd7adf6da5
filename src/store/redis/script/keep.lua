-- Makes a key last for at least `duration`. The margin spares a busy key most of these writes.
return function(key, override, server_time, duration)
  local MARGIN_MS, ms = 450, duration / 1000 + 1
  if override == '' then
    if redis.call('PTTL', key) < ms then
      redis.call('PEXPIRE', key, string.format('%d', ms + MARGIN_MS))
    end
  else
    local needed_until = math.floor(server_time / 1000 + ms)
    if tonumber(redis.call('HGET', key, 'until')) < needed_until then
      redis.call('HSET', key, 'until', needed_until + MARGIN_MS)
    end
  end
end
