-- Moves whole pages out of a log's entries, after those that it has. It returns the entries that
-- are left, and the fields and values to write.
return function(key, id, entries)
  local MARKER, PAGE_BYTES = '~~pages~', 6 * 16
  local place, first, pages, size = entries:find(MARKER, 1, true), 0, 0, 0
  local from = place and place + 16 or 1 + PAGE_BYTES
  if place then
    first, pages, size = struct.unpack('<HHI4', entries, place + 8)
  end
  local needed = pages + (#entries + 1 - from) / PAGE_BYTES
  if needed >= size + 1 and first > 0 then
    -- A ring that has gone round cannot grow in place. The spare room makes this rare.
    entries, place, from = import('pages').gather(key, id, entries), nil, 1 + PAGE_BYTES
    first, pages, size = 0, 0, math.floor(1.25 * needed) + 2
  end
  local front, writes = entries:sub(1, place and place - 1 or PAGE_BYTES), {}
  while from + PAGE_BYTES - 1 <= #entries do
    size = size > pages and size or pages + 1
    writes[#writes + 1] = id .. '/' .. string.char((first + pages) % size)
    writes[#writes + 1] = entries:sub(from, from + PAGE_BYTES - 1)
    pages, from = pages + 1, from + PAGE_BYTES
  end
  return front .. struct.pack('<c8HHI4', MARKER, first, pages, size) .. entries:sub(from), writes
end
