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
