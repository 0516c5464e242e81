import pytest


@pytest.fixture
def enrol(proxy, backend):
    def add(name, priority=0, ceiling=100, allow_paid=False, **fields):
        account = backend.account(name, **fields)
        proxy.add_account(account, priority=priority, ceiling=ceiling, allow_paid=allow_paid)
        return account

    return add
