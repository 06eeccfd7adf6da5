"""What goes again, when, and what the caller gets in the end."""

import io
from datetime import timedelta
from itertools import pairwise

import pytest

from sluicegate import RateLimitExceeded


def gaps(upstream):
    return [later - earlier for earlier, later in pairwise(upstream.times)]


def test_backoff_doubles_and_the_fifth_response_is_returned(caller, upstream):
    upstream.will_answer(503, times=2)
    upstream.will_answer(429, times=9)
    response = caller()(upstream.url)
    assert (response.status_code, response.content) == (429, b"body")
    shares = [gap / least for gap, least in zip(gaps(upstream), [1, 2, 4, 8], strict=True)]
    assert all(1 <= share <= 1.25 for share in shares) and len(set(shares)) > 1


def test_backoff_stops_growing_at_30_seconds(caller_of, upstream):
    upstream.will_answer(503, times=69)
    assert caller_of("requests", tries=70, deadline=None)(upstream.url).status_code == 200
    assert gaps(upstream)[5:] == pytest.approx([30] * 64)


def test_retry_after_is_waited_for(caller, upstream):
    upstream.will_answer(429, "Retry-After: 45")
    upstream.will_answer(
        503, "Date: Fri, 15 Jan 2027 08:00:00 GMT", "Retry-After: Fri, 15 Jan 2027 08:00:07 GMT"
    )
    upstream.will_answer(429, "Retry-After: 9", "Retry-After: 20", "Retry-After: 3")
    upstream.will_answer(429, "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 60")
    assert caller()(upstream.url).status_code == 200
    assert gaps(upstream) == pytest.approx([45, 7, 20, 60])


def test_only_what_is_safe_to_repeat_goes_again(caller, upstream):
    call = caller()
    for status, method, headers, tries in [
        (429, "PUT", {}, 2),
        (429, "DELETE", {}, 2),
        (429, "POST", {}, 1),
        (503, "PATCH", {}, 1),
        (503, "POST", {"idempotency-key": "k"}, 2),
        (503, "POST", {"Idempotency-Key": ""}, 1),
        (500, "GET", {}, 1),
        (403, "GET", {}, 1),
    ]:
        upstream.arrivals.clear()
        upstream.will_answer(status)
        call(upstream.url, method, b"data", headers=headers)
        assert [arrival.body for arrival in upstream.arrivals] == [b"data"] * tries, method


def test_a_streamed_body_is_sent_once(caller, upstream):
    upstream.will_answer(429)
    response = caller()(upstream.url, "PUT", iter([b"da", b"ta"]))
    assert (response.status_code, response.content) == (429, b"body")
    assert [arrival.body for arrival in upstream.arrivals] == [b"data"]


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


def test_a_form_with_a_file_goes_again_whole(caller, upstream):
    upstream.will_answer(429)
    caller()(upstream.url, "PUT", files={"upload": io.BytesIO(b"contents")})
    first, second = upstream.arrivals
    assert b"contents" in first.body and first.body == second.body


@pytest.mark.parametrize(
    ("kind", "file", "tries"),
    [("requests", io.BytesIO, 2), ("requests", Pipe, 1), ("httpx", Pipe, 1)],
)
def test_a_file_goes_again_only_if_it_is_rewound(caller_of, upstream, kind, file, tries):
    upstream.will_answer(429)
    body = file(b"skip data")
    body.read(5)
    caller_of(kind)(upstream.url, "PUT", body)
    assert [arrival.body for arrival in upstream.arrivals] == [b"data"] * tries


def test_a_form_with_a_pipe_is_sent_once(caller_of, upstream):
    upstream.will_answer(429)
    assert caller_of("httpx")(upstream.url, "PUT", files={"upload": Pipe(b"x")}).status_code == 429


def test_a_retry_that_would_pass_the_deadline_is_not_waited_for(caller, upstream, clock):
    upstream.will_answer(503, times=9)
    assert caller(deadline=timedelta(seconds=6))(upstream.url).status_code == 503
    assert len(upstream.times) == 3 and clock() == upstream.times[-1]


def test_a_turn_past_the_deadline_raises_at_once(caller, upstream, clock):
    call = caller("1/hour")
    call(upstream.url)
    with pytest.raises(RateLimitExceeded, match="1/hour"):
        call(upstream.url)
    assert upstream.times == [clock()] == [0]


@pytest.mark.parametrize("value", ["soon", "-5", "NaN", "inf", "", "1e99", "\xff\xfe", "0"])
def test_a_malformed_wait_leaves_the_backoff(caller_of, upstream, value):
    fields = ["Retry-After", "RateLimit", "X-RateLimit-Reset", "Date"]
    upstream.will_answer(429, "X-RateLimit-Remaining: 0", *(f"{name}: {value}" for name in fields))
    assert caller_of("httpx")(upstream.url).status_code == 200
    assert 1 <= upstream.times[1] <= 1.25


@pytest.mark.parametrize("value", ["999999999", "9" * 500, "Fri, 31 Dec 9999 23:59:59 GMT"])
def test_an_absurd_wait_holds_nobody_up(caller_of, upstream, value):
    call = caller_of("requests", deadline=None)
    upstream.will_answer(429, f"Retry-After: {value}")
    upstream.will_answer(200, "RateLimit-Remaining: 0", f"RateLimit-Reset: {value}")
    assert [call(upstream.url).status_code for _ in range(3)] == [429, 200, 200]
    assert upstream.times == [0, 0, 0]
