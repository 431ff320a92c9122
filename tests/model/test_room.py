"""Who gets a GPU next, as a pure decision."""

from hypothesis import given
from hypothesis import strategies as st

from mps_agent.model.room import Ledger, Room
from mps_agent.model.status import BookingRules, ClientStatus, HostBooking

RULES = BookingRules()


def job(number, mib, waits=False, user="ann"):
    return HostBooking(number, len(user), 100 + number, mib, waits, user)


def choice(rooms, new):
    return Ledger(rooms, new.number).choose(dict.fromkeys(rooms, new))


def test_what_counts_as_taken():
    bookings = job(1, 4000), job(2, 0), job(3, 9000, waits=True)

    def free(*processes):
        return Room(10_000, RULES, bookings, processes).free_mib

    assert free() == 6000
    assert free(ClientStatus(1, 3000, share_mib=4000, booking="1.101")) == 6000
    assert free(*(ClientStatus(n, 3000, booking="1.101") for n in (1, 2))) == 4000
    assert free(ClientStatus(1, 500, share_mib=8000, booking="2.102")) == 5500  # it named no share
    assert free(ClientStatus(1, 500, share_mib=2000)) == 4000  # a container
    assert free(ClientStatus(1, 700, booking="9.109")) == 5300
    assert Room(10_000, BookingRules(1.5), [job(1, 4000)]).free_mib == 11_000


def test_a_job_that_waits_holds_up_later_ones_on_its_own_gpus():
    rooms = {
        "gpu0": Room(10_000, RULES, [job(1, 6000), job(3, 8000, waits=True)]),
        "gpu1": Room(10_000, RULES, [job(2, 7000)]),
    }
    assert choice(rooms, job(4, 3000)) == "gpu1"
    assert choice(rooms, job(4, 4000)) is None
    assert choice(rooms, job(4, 0)) == "gpu0"
    assert Ledger(rooms, 4).obstacle(dict.fromkeys(rooms, job(4, 4000))) == (
        "there is no room for 4000 MiB: gpu0 has 4000 MiB free with 1 job waiting, gpu1 has 3000 "
        "MiB free"
    )


def test_an_earlier_job_that_fits_keeps_only_its_own_room():
    rooms = {"gpu0": Room(10_000, RULES, [job(1, 6000, waits=True)])}
    assert [choice(rooms, job(2, mib)) for mib in (4000, 4001)] == ["gpu0", None]


def test_a_job_at_its_allowance_holds_up_only_its_owner():
    rules = BookingRules(1, 5000, {"robert": None})
    rooms = {"gpu0": Room(20_000, rules, [job(1, 4000), job(2, 3000, waits=True)])}
    assert choice(rooms, job(3, 1000)) is None
    assert choice(rooms, job(3, 9000, user="robert")) == "gpu0"
    assert choice(rooms, job(3, 5001, user="carl")) is None


@given(
    st.lists(st.tuples(st.integers(1, 10), st.sampled_from(["ann", "carl"])), max_size=25),
    st.randoms(),
)
def test_in_any_order_of_turns_nothing_is_overbooked_and_every_job_runs(asked, random):
    rules = BookingRules(1, 15)
    waiting = [job(n, mib, True, user) for n, (mib, user) in enumerate(asked, 1)]
    running = {"gpu0": [], "gpu1": []}
    while waiting:
        started = False
        for each in random.sample(waiting, len(waiting)):
            rooms = {name: Room(10, rules, own + waiting) for name, own in running.items()}
            if name := choice(rooms, each):
                waiting.remove(each)
                running[name].append(job(each.number, each.memory_mib, user=each.user))
                started = True
            everyone = [one for own in running.values() for one in own]
            assert all(sum(one.memory_mib for one in own) <= 10 for own in running.values())
            assert sum(one.memory_mib for one in everyone if one.user == each.user) <= 15
        assert started or everyone  # or the queue would be stuck
        if not started:
            random.choice([own for own in running.values() if own]).pop()
