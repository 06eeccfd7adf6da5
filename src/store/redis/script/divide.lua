-- The quotient and remainder of (a * b + c) / d, however large the product.
return function(a, b, c, d)
  local sum = a * b + c
  if sum < 2 ^ 53 then
    local rest = math.fmod(sum, d)
    return (sum - rest) / d, rest
  end
  local rest, part = math.fmod(c, d), math.fmod(b, d)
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
    a = math.floor(a / 2)
  end
  return quotient, rest
end
