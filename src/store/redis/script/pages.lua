-- Reading a long log's pages. `entries` are those in its head, where a marker stands for the pages.
-- A page that is no longer needed is not deleted, since ACL users are not asked to allow HDEL. The
-- ring comes round to its field again.

local MARKER, MARKER_FORMAT = '~~pages~', '<c8HHI4'
local pages = {}

-- The entries before the marker, the ring of pages, and the entries after the marker.
local function split(entries)
  local place = entries:find(MARKER, 1, true)
  if not place then
    return '', { count = 0 }, entries
  end
  local _, first, count, size = struct.unpack(MARKER_FORMAT, entries, place)
  local ring = { first = first, count = count, size = size }
  return entries:sub(1, place - 1), ring, entries:sub(place + 16)
end

local function read(key, id, ring, nth)
  return redis.call('HGET', key, id .. '/' .. string.char((ring.first + nth) % ring.size))
end

-- The first of 0 to `count` - 1 to pass a test that all later ones pass too, or else `count`.
local function bisect(count, test)
  local low, high = 0, count
  while low < high do
    local middle = math.floor((low + high) / 2)
    if test(middle) then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

local function first_page_to_pass(key, id, ring, test)
  return bisect(ring.count, function(nth)
    local page = read(key, id, ring, nth)
    return test(struct.unpack('<dd', page, #page - 15))
  end)
end

local function first_time_to_pass(entries, test)
  local place = 1 + 16 * bisect(#entries / 16, function(nth)
    return test(struct.unpack('<dd', entries, 1 + 16 * nth))
  end)
  return place < #entries and struct.unpack('<d', entries, place)
end

-- The time of the first entry whose time and total pass a test that all later ones pass too.
function pages.find(key, id, entries, test)
  local front, ring, back = split(entries)
  local time = first_time_to_pass(front, test)
  if time then
    return time
  end
  local nth = first_page_to_pass(key, id, ring, test)
  return first_time_to_pass(nth < ring.count and read(key, id, ring, nth) or back, test)
end

-- The last page that has expired whole, and how many come before it. There has to be one.
function pages.last_expired(key, id, entries, cutoff)
  local _, ring = split(entries)
  local nth = first_page_to_pass(key, id, ring, function(time)
    return time > cutoff
  end) - 1
  return read(key, id, ring, nth), nth
end

-- Takes pages back into the head, newest first, until there are two entries or more after the
-- marker and the first of them is from before `since`. With no `since` it takes every page.
function pages.gather(key, id, entries, since)
  local front, ring, back = split(entries)
  local parts = { back }
  local function is_enough(earliest)
    return since and #earliest > 16 and struct.unpack('<d', earliest) < since
  end
  while ring.count > 0 and not is_enough(parts[1]) do
    ring.count = ring.count - 1
    table.insert(parts, 1, read(key, id, ring, ring.count))
  end
  if ring.count > 0 then
    front = front .. struct.pack(MARKER_FORMAT, MARKER, ring.first, ring.count, ring.size)
  end
  return front .. table.concat(parts)
end

return pages
