import asyncio
import weakref

from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.plugins import Item
from mitmcodex.plugins.memo import Memo


def numbered(numbers):
    return [Item.message("user", str(number)) for number in numbers]


async def odd(item):
    return item.text if int(item.text) % 2 else None


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), max_size=6), st.sampled_from([500, 10**6]))
def test_results_are_right_as_a_long_history_grows_shrinks_and_forks(endings, limit):
    async def check():
        memo = Memo(len, limit)
        for ending in endings:
            numbers = [*range(70), *ending]
            assert await memo.map(numbered(numbers), odd) == tuple((i, str(n)) for i, n in enumerate(numbers) if n % 2)

    asyncio.run(check())


async def test_memory_is_bounded_and_what_is_in_use_stays():
    memo, made = Memo(lambda result: 1000, limit=20_000), []

    async def copy(item):
        made.append(weakref.ref(result := Item(item.raw)))
        return result

    for number in range(1, 500):
        await memo.map(numbered([0, number]), copy)
    assert len(made) == 500
    assert sum(result() is not None for result in made) < 45
