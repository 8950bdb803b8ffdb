from rota.client.background import credential_keeper, ssh_keeper
from rota.client.transport.connection import Connection
from rota.wire.addresses import Address


def test_keepers_take_the_locks_that_those_of_the_last_release_hold():
    connection = Connection(Address(("127.0.0.1:7000",), "pin", "secret"))
    assert ssh_keeper.keeper_lock(connection, 12).name == "keeper-64f46a7526a1-12.lock"
    assert credential_keeper.keeper_lock(connection, "k").name == "renewer-6e8761b9aed7-k.lock"
