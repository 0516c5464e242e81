import attrs
from hypothesis import given
from hypothesis import strategies as st

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import back_at, choose
from mitmcodex.accounts.login import Login
from mitmcodex.accounts.quota.limits import ACCESS, AccountState, Cooldown
from mitmcodex.protocol.quota import Credits, Quota, Window

NOW = 1000
NAMES = "abcd"
CHATGPT, KEY = Login({"tokens": {"access_token": "t"}}), Login({"OPENAI_API_KEY": "k"})


def mostly(usual, rare):
    return st.integers(0, 4).flatmap(lambda roll: rare if roll == 4 else st.just(usual))


windows = st.none() | st.builds(
    Window, st.sampled_from([0, 50, 80, 100]), st.sampled_from([300, 10080]), st.integers(900, 2000)
)
cooldowns = st.builds(Cooldown, st.integers(900, 2000), st.just("why"), st.booleans())


def state_of(quota, general=None, for_big=None):
    state = AccountState().with_quotas([quota], 899)  # before any window has reset
    state = state.with_cooldown(ACCESS, "", general, NOW) if general else state
    return state.with_cooldown(None, "big", for_big, NOW) if for_big else state


quotas = st.builds(Quota, windows, windows, st.builds(Credits, st.booleans())).filter(lambda quota: quota.windows)
states = st.builds(state_of, quotas, mostly(None, cooldowns), mostly(None, cooldowns))
pools = st.lists(
    st.builds(
        Account,
        name=st.sampled_from(NAMES),
        login=mostly(CHATGPT, st.just(KEY)),
        enabled=mostly(True, st.just(False)),
        priority=st.integers(0, 1),
        ceiling=mostly(100, st.just(80)),
        allow_paid=st.booleans(),
        dead=mostly(None, st.just("expired")),
        state=states,
    ),
    unique_by=lambda account: account.name,
    min_size=2,
)
models = st.sampled_from(["big", "small"])


def used(account):
    quota = account.state.limit("codex")
    return 0 if account.login is KEY else max((w.used_percent for w in quota.windows if w.reset_at > NOW), default=0)


def costs_money(account):
    return account.login is KEY or used(account) >= 100


def may_serve(account, model):
    """The rules, said a second way."""
    limits = map(account.state.limit, (ACCESS, f"model:{model}"))
    benched = any(limit.cooldown and limit.cooldown.until > NOW for limit in limits)
    keeps_reserve = account.ceiling == 100 or used(account) < account.ceiling
    can_pay = account.allow_paid and (account.login is KEY or account.has_credits)
    return (
        account.enabled and not account.dead and not benched and keeps_reserve and (can_pay or not costs_money(account))
    )


@given(pools, models, st.none() | st.sampled_from(NAMES), st.sets(st.sampled_from(NAMES), max_size=2))
def test_it_chooses_an_account_that_may_serve_whenever_there_is_one_and_the_pinned_one_first(
    pool, model, pinned, tried
):
    able = [account for account in pool if may_serve(account, model) and account.name not in tried]
    chosen = choose(pool, NOW, model, pinned, tried)
    assert chosen in able if able else chosen is None
    if pinned in [account.name for account in able if costs_money(account) == costs_money(chosen)]:
        assert chosen.name == pinned


@given(pools, models)
def test_a_new_conversation_goes_by_priority_and_pays_last(pool, model):
    chosen = choose(pool, NOW, model)
    for other in (account for account in pool if may_serve(account, model)):
        assert (not costs_money(chosen), chosen.priority) >= (not costs_money(other), other.priority)


@given(st.lists(st.integers(1001, 9000), min_size=1, unique=True), st.booleans())
def test_among_equals_the_fullest_window_that_resets_soonest_wins_in_either_slot(resets, swapped):
    def account(reset):
        pair = [Window(5, 300, 10_001 - reset + NOW), Window(60, 10080, reset)]
        return Account(str(reset), CHATGPT, state=state_of(Quota(*pair[:: -1 if swapped else 1])))

    assert choose([Account("unknown", CHATGPT), *map(account, resets)], NOW).name == str(min(resets))


def test_an_account_is_back_when_its_last_full_window_resets():
    spent = Account("a", CHATGPT, state=state_of(Quota(Window(100, 300, 1500), Window(90, 10080, 1900))))
    assert (back_at(spent, NOW), back_at(attrs.evolve(spent, ceiling=80), NOW)) == (1500, 1900)
    assert choose([spent], 1500) == spent
