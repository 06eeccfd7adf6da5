-- Puts a log's next page before the marker at `place`, which has come to the front. It returns the
-- entries from there on, and their number. Of pages that have expired by `cutoff` it keeps only the
-- last, which has the total that has expired.
return function(key, id, entries, place, count, cutoff)
  local first, pages, size = struct.unpack('<HHI4', entries, place + 8)
  local page, skipped = redis.call('HGET', key, id .. '/' .. string.char(first)), 0
  if struct.unpack('<d', page, #page - 15) <= cutoff then
    page, skipped = import('pages').last_expired(key, id, entries, cutoff)
  end
  first, pages = (first + skipped + 1) % size, pages - skipped - 1
  local marker = pages > 0 and struct.pack('<c8HHI4', '~~pages~', first, pages, size) or ''
  return page .. marker .. entries:sub(place + 16), count - skipped * #page / 16
end
