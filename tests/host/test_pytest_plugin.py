def test_the_fixture_gives_each_test_a_clock_and_a_fresh_count(pytester, shared_url):
    pytester.makepyfile(
        f"""
        import flask, pytest
        from sluicegate.flask import Gate

        app = flask.Flask(__name__)
        gate = Gate(app, default="2/minute", store={shared_url!r})
        app.get("/")(lambda: "ok")

        def admitted():
            return sum(app.test_client().get("/").status_code == 200 for _ in range(5))

        def test_before():
            assert admitted() == 2

        @pytest.mark.parametrize("run", range(2))
        def test_with_the_clock(run, sluicegate_clock):
            assert admitted() == 2
            sluicegate_clock.advance(60)
            assert admitted() == 2

        def test_after():
            assert admitted() == 0
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=4)


def test_the_fixture_covers_limiters_and_transports(pytester, shared_url):
    pytester.makepyfile(
        f"""
        import asyncio, httpx, pytest
        from sluicegate import Limiter, ManualClock, TokenBucket
        from sluicegate.httpx import Transport

        MAKERS = [
            lambda plain=Limiter("2/hour"): plain,
            lambda bucket=TokenBucket(2, 1 / 3600): bucket,
            lambda: Limiter("2/hour", name="login"),
            lambda: Limiter("2/hour", name="login", store={shared_url!r}),
        ]
        own_clock = Limiter("2/hour", clock=ManualClock())
        upstream = httpx.MockTransport(lambda request: httpx.Response(200))
        client = httpx.Client(transport=Transport("1/minute", upstream))

        def admitted():
            return [sum(make().allow() for _ in range(5)) for make in MAKERS]

        def test_before():
            assert [make().allow() for make in MAKERS] == [True] * 4

        @pytest.mark.parametrize("run", range(2))
        def test_with_the_clock(run, sluicegate_clock):
            assert admitted() == [2] * 4 and own_clock.consume(2)
            sluicegate_clock.advance(7200)
            assert admitted() == [2] * 4 and not own_clock.allow()

            start = sluicegate_clock()
            for make in MAKERS:
                assert make().acquire(2) and asyncio.run(make().aio.acquire(2))
            assert sluicegate_clock() - start >= 4 * 3600
            start = sluicegate_clock()
            assert [client.get("http://api.test").status_code for _ in range(3)] == [200] * 3
            assert 120 <= sluicegate_clock() - start < 121

        def test_after():
            assert admitted() == [1] * 4
        """
    )
    pytester.runpytest_subprocess(timeout=60).assert_outcomes(passed=4)
