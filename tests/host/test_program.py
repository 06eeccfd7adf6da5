"""A limiter with no store holds for the whole program, however that starts its processes."""

import os
import signal

import pytest
import redis
from support.programs import files_of, groups_kept_by, outside_tests
from support.servers import wait_for

from sluicegate import Limiter

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these need fork")

METHODS = ["fork", "spawn", "forkserver"]
HAS_PROC = os.path.exists("/proc/self")

TASKS = """
    import sluicegate

    def made_by_a_helper():
        return sluicegate.TokenBucket(10, 1e-6)

    at_the_top = sluicegate.Limiter("10/hour")
    helped = made_by_a_helper()
    several = [sluicegate.Limiter("10/hour") for _ in range(2)]

    class Client:
        limiter = sluicegate.Limiter("10/hour")

    def spend(_=None):
        named = sluicegate.Limiter("10/hour", name="login")
        own = sluicegate.Limiter("1/hour")
        limiters = [at_the_top, helped, *several, Client.limiter, named, own]
        return [limiter.allow("alice") for limiter in limiters]

    def totals(rows):
        print(*map(sum, zip(*rows)), flush=True)
"""


def shared_but_the_last(calls):
    return ["10"] * 6 + [str(calls)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pool", ["Pool", "executor"])
def test_a_pool_has_one_budget_with_its_parent(pool, method, folder):
    main = """
        import concurrent.futures, multiprocessing, sys
        import sluicegate, tasks

        in_main = sluicegate.Limiter("10/hour")

        def job(given):
            return [in_main.allow(), given.allow(), *tasks.spend()]

        if __name__ == "__main__":
            context, given = multiprocessing.get_context(sys.argv[2]), sluicegate.Limiter("10/hour")
            rows = [job(given) for _ in range(3)]
            executor = lambda size: concurrent.futures.ProcessPoolExecutor(size, context)
            with (context.Pool if sys.argv[1] == "Pool" else executor)(3) as pool:
                rows += pool.map(job, [given] * 40)
            tasks.totals([*rows, job(given)])
    """
    assert folder.run(main, pool, method, tasks=TASKS) == ["10", "10", *shared_but_the_last(44)]


@pytest.mark.parametrize("method", METHODS)
def test_so_do_workers_whose_parent_imports_it_late_or_never(method, folder):
    main = """
        import multiprocessing, sys

        def job(_):
            import tasks
            return tasks.spend()

        if __name__ == "__main__":
            context, rows = multiprocessing.get_context(sys.argv[1]), []
            for step in ["pool", "pool", "parent", "pool", "pool"]:
                with context.Pool(2) as pool:
                    rows += (map if step == "parent" else pool.map)(job, range(3))
            sys.modules["tasks"].totals(rows)
    """
    assert folder.run(main, method, tasks=TASKS) == shared_but_the_last(15)


def test_a_fork_server_may_preload_the_module(folder):
    main = """
        import multiprocessing, tasks

        if __name__ == "__main__":
            rows = [tasks.spend() for _ in range(3)]
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["tasks"])
            with context.Pool(2) as pool:
                tasks.totals(rows + pool.map(tasks.spend, range(20)))
    """
    assert folder.run(main, tasks=TASKS) == shared_but_the_last(23)


def test_the_workers_of_workers_share_too(folder):
    main = """
        import concurrent.futures, multiprocessing, tasks

        def branch(methods):
            if not methods:
                return [tasks.spend() for _ in range(3)]
            context = multiprocessing.get_context(methods[0])
            with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
                return sum(pool.map(branch, [methods[1:]] * 2), [])

        if __name__ == "__main__":
            tasks.totals(branch([]) + branch(["spawn", "fork", "spawn"]))
    """
    assert folder.run(main, tasks=TASKS) == shared_but_the_last(27)


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib(backend, folder):
    main = """
        import joblib, sys
        import sluicegate, tasks

        in_main = sluicegate.Limiter("10/hour")

        def job():
            return [in_main.allow(), *tasks.spend()]

        if __name__ == "__main__":
            rows = [job() for _ in range(3)]
            jobs = [joblib.delayed(job)() for _ in range(30)]
            tasks.totals(rows + joblib.Parallel(2, backend=sys.argv[1])(jobs))
    """
    assert folder.run(main, backend, tasks=TASKS) == ["10", *shared_but_the_last(33)]


@pytest.fixture
def broker(lasting):
    lasting("redis").admin.flushall()
    return lasting("redis").url


def test_celery(folder, broker, serve):
    jobs = f"""
        import celery

        app = celery.Celery(broker={broker!r}, backend={broker!r})

        @app.task
        def job():
            import tasks
            return tasks.spend()
    """
    folder.write(jobs=jobs, tasks=TASKS)
    options = "worker --pool prefork --concurrency 3 --max-tasks-per-child 4"
    serve(
        f"celery -A jobs {options}",
        cwd=folder.path,
        env=outside_tests(PYTHONPATH="."),
        listens=False,
    )
    main = """
        import jobs, tasks
        tasks.totals([result.get(60) for result in [jobs.job.delay() for _ in range(24)]])
    """
    assert folder.run(main) == shared_but_the_last(24)


@pytest.mark.parametrize("worker", ["rq.Worker", "rq.SpawnWorker"])
def test_rq_and_its_next_run(worker, folder, broker, serve):
    import rq

    folder.write(tasks=TASKS)
    with redis.Redis.from_url(broker) as connection:
        for _ in range(2):
            jobs = [rq.Queue(connection=connection).enqueue("tasks.spend") for _ in range(12)]
            command = f"rq worker --url {broker} --worker-class {worker}"
            server = serve(command, cwd=folder.path, env=outside_tests(), listens=False)
            wait_for(jobs[-1].return_value)
            server.kill()
            totals = map(sum, zip(*(job.return_value() for job in jobs), strict=True))
            assert list(map(str, totals)) == shared_but_the_last(12)


@pytest.mark.parametrize("imports", ["import tasks", ""], ids=["before", "after"])
def test_a_fork_for_each_job_and_the_next_run(imports, folder):
    main = f"""
        import os
        {imports}

        for _ in range(12):
            if os.fork() == 0:
                os.setsid()
                import tasks
                print("".join(str(int(fits)) for fits in tasks.spend()), flush=True)
                os._exit(0)
            os.wait()
    """
    for _ in range(2):
        assert folder.run(main, tasks=TASKS) == ["1111111"] * 10 + ["0000001"] * 2


def test_a_program_that_becomes_a_daemon_keeps_its_budget(folder):
    main = """
        import multiprocessing, os, subprocess, sys, time
        import tasks

        if __name__ == "__main__":
            rows, parent = [tasks.spend() for _ in range(3)], os.getpid()
            if os.fork():
                sys.exit()
            os.setsid()
            while os.getppid() == parent:
                time.sleep(0.01)
            subprocess.run([sys.executable, "-c", "import tasks, os; os.fork()"], check=True)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                tasks.totals(rows + pool.map(tasks.spend, range(20)))
    """
    assert folder.run(main, tasks=TASKS) == shared_but_the_last(23)


def test_a_program_that_restarts_itself_with_exec_shares_with_its_new_workers(folder):
    main = """
        import multiprocessing, os, sys, tasks

        if __name__ == "__main__":
            rows = [tasks.spend() for _ in range(3)]
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                tasks.totals(rows + pool.map(tasks.spend, range(20)))
            if sys.argv[2:]:
                os.execv(sys.executable, [sys.executable, "main.py", *sys.argv[2:]])
    """
    assert folder.run(main, "fork", "fork", "spawn", tasks=TASKS) == shared_but_the_last(23) * 3


def test_a_limiter_is_still_the_same_after_an_edit_has_moved_its_line(folder):
    main = """
        import multiprocessing, pathlib, pair

        def left():
            return pair.first.peek().remaining, pair.second.peek().remaining

        if __name__ == "__main__":
            pair.first.consume(3)
            source = pathlib.Path(pair.__file__)
            source.write_text(source.read_text().replace("# To be deleted.\\n", ""))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.apply(left))
    """
    pair = """
        import sluicegate
        # To be deleted.
        first = sluicegate.Limiter("5/hour")
        second = sluicegate.Limiter("5/hour")
    """
    assert folder.run(main, pair=pair) == ["2", "5"]


def test_a_function_makes_a_new_budget_in_workers_that_were_forked_during_an_import(folder):
    forking = """
        import multiprocessing, sluicegate

        def job():
            print(sluicegate.Limiter("1/hour").allow(), flush=True)

        for _ in range(3):
            (worker := multiprocessing.get_context("fork").Process(target=job)).start()
            worker.join()
    """
    assert folder.run("import forking", forking=forking) == ["True"] * 3


def test_two_programs_at_once_count_apart(folder):
    main = """
        import multiprocessing, tasks

        if __name__ == "__main__":
            multiprocessing.current_process().authkey = b"the same in both"
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                tasks.totals(pool.map(tasks.spend, range(20)))
                input()
    """
    folder.write(main=main, tasks=TASKS)
    with folder.start("main.py") as first:
        assert first.stdout.readline().split() == shared_but_the_last(20)
        with folder.start("main.py") as second:
            assert second.communicate("\n")[0].split() == shared_but_the_last(20)
        first.communicate("\n")


def test_memory_asks_for_a_budget_in_each_process(folder):
    main = """
        import multiprocessing, sluicegate

        def job(given):
            named = sluicegate.Limiter("2/hour", store="memory://", name="x")
            return given.allow(), named.allow()

        if __name__ == "__main__":
            given, rows = sluicegate.Limiter("2/hour", store="memory://"), []
            for _ in range(2):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    rows += pool.map(job, [given] * 5, chunksize=1)
            print(*map(sum, zip(*rows, job(given))))
    """
    assert folder.run(main) == ["5", "5"]


@pytest.mark.parametrize("max_memory", [None, 4_000_000])
def test_all_that_a_limiter_holds_comes_through_a_fork(max_memory, folder):
    main = f"""
        import os, sluicegate

        def make(rate):
            return sluicegate.Limiter(rate, max_memory={max_memory})

        log, quota, slots = make("900/hour"), make("9/hour burst 9; 20/month"), make("2 concurrent")
        log.consume_many(["busy"] * 800 + [*range(10_000)])
        log.override("gold", "5000/hour")
        quota.consume(4)
        refundable, slot = log.reserve(50, "busy"), slots.reserve()

        def report():
            left = [log.peek(1, key).remaining for key in ("busy", 9999, "gold")]
            print(*left, quota.peek().remaining, slots.peek().remaining, flush=True)

        def in_a_child():
            if os.fork() == 0:
                report()
                slot.release()
                os._exit(0)
            os.wait()

        in_a_child()
        report()
        refundable.settle(10)
        slot.release()
        in_a_child()
    """
    before, after = ["50", "899", "5000", "5", "1"], ["90", "899", "5000", "5", "2"]
    assert folder.run(main) == before + before + after


def test_no_count_is_lost_when_threads_decide_during_the_move(folder):
    main = """
        import os, threading, sluicegate

        def spend(limiter, admitted):
            for _ in range(1500):
                admitted.append(sum(limiter.consume_many(range(8))) + limiter.allow(0))

        for _ in range(40):
            limiter, admitted = sluicegate.FixedWindow(10**8, 10**6), []
            threads = [threading.Thread(target=spend, args=[limiter, admitted]) for _ in range(3)]
            [thread.start() for thread in threads]
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            [thread.join() for thread in threads]
            assert sum(admitted) == sum(10**6 - limiter.peek(1, key).remaining for key in range(8))
    """
    folder.run(main)


def test_forks_make_limiters_and_hold_slots_under_names_of_their_own(folder):
    main = """
        import os, signal, time, sluicegate

        slots, done = sluicegate.Limiter("2 concurrent"), os.pipe()

        def start():
            if (pid := os.fork()) == 0:
                own, slot = sluicegate.Limiter("1/hour"), slots.reserve()
                if os.fork() == 0:
                    os._exit(0)
                print(own.allow(), flush=True)
                os.write(done[1], b".")
                time.sleep(60)
            os.read(done[0], 1)
            return pid

        killed, alive = start(), start()
        os.kill(killed, signal.SIGKILL)
        try:
            slots.reserve(timeout=20)
        finally:
            os.kill(alive, signal.SIGKILL)
    """
    assert folder.run(main) == ["True", "True"]


def test_a_named_limiter_lasts_however_briefly_each_one_lives(request):
    for store in [None, "memory://"]:
        options = {"name": request.node.name, "store": store}
        assert sum(Limiter("5/hour", **options).allow("alice") for _ in range(99)) == 5
        with pytest.raises(ValueError, match="already has max_memory=256000000"):
            Limiter("5/hour", max_memory=10**6, **options)


@pytest.mark.skipif(not HAS_PROC, reason="it cannot tell that it is no worker")
def test_one_process_makes_no_file_and_imports_nothing(folder):
    main = """
        import copy, os, subprocess, sys
        before = {*sys.modules}
        import tasks
        tasks.spend()
        print(*{name.split(".")[0] for name in {*sys.modules} - before} - {"tasks"})
        copy.deepcopy(tasks.at_the_top).allow()
        subprocess.run([sys.executable, "-c", ""])
        import multiprocessing.pool, concurrent.futures.process
        tasks.spend()
        print(flush=True)
        input()
    """
    folder.write(main=main, tasks=TASKS)
    with folder.start("main.py") as process:
        assert process.stdout.readline() == "sluicegate\n"
        assert process.stdout.readline() == "\n"
        assert not groups_kept_by(process.pid)
        process.communicate("\n")


POOL_THEN_WAIT = """
    import multiprocessing, sys, tasks

    if __name__ == "__main__":
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
            tasks.totals(pool.map(tasks.spend, range(20)))
        input()
"""


@pytest.mark.parametrize("method", METHODS)
def test_a_program_removes_its_files_as_it_exits(method, folder):
    folder.write(main=POOL_THEN_WAIT, tasks=TASKS)
    with folder.start("main.py", method) as process:
        process.stdout.readline()
        kept = groups_kept_by(process.pid)
        assert len(kept) == 1
        process.communicate("\n")
    if method == "forkserver":
        # The fork server outlives the program by a moment, so it may be left to the next one.
        next_program = "import os, tasks; os.fork() or os._exit(0); os.wait()"
        wait_for(lambda: not folder.python("-c", next_program) and not files_of(kept))
    assert not files_of(kept)


def test_killed_programs_do_not_pile_up(folder):
    main = "import os, tasks; os.fork() or os._exit(0); os.wait(); input('ready\\n')"
    folder.write(main=main, tasks=TASKS)
    killed = set()
    for _ in range(3 if HAS_PROC else 20):
        with folder.start("main.py") as process:
            process.stdout.readline()
            killed |= groups_kept_by(process.pid)
            process.send_signal(signal.SIGKILL)
    left = [name for name in killed if files_of([name])]
    assert len(killed) > len(left) and len(left) <= (1 if HAS_PROC else 17)


def test_a_second_interpreter_is_refused_by_name(folder):
    pytest.importorskip("_testcapi")
    main = """
        import _testcapi, ipaddress, sluicegate
        _testcapi.run_in_subinterp('''
        try:
            import sluicegate
        except ImportError as error:
            print("WSGIApplicationGroup" in str(error), flush=True)
        ''')
        print(sluicegate.Limiter("1/hour").allow(ipaddress.ip_address("::1")))
    """
    assert folder.run(main) == ["True", "True"]
