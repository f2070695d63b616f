from types import SimpleNamespace

import pytest

from traces.graph import Node
from traces.matching import (
    UNKNOWN_RANK,
    CollectiveMismatch,
    Route,
    RouteCalls,
    calls_by_route,
    collective_mismatch,
    route_of,
)


def test_sends_meet_receives_by_direction_and_tag_in_order():
    routes = calls_by_route(
        [
            (0, Node("send", peer=1), "first"),
            (0, Node("send", peer=1, tag=5), "tagged"),
            (0, Node("send", peer=1), "second"),
            (0, Node("recv", peer=1), "reply"),
            (1, Node("recv", peer=0), "takes first"),
            (1, Node("recv", peer=0), "takes second"),
        ]
    )
    assert routes[0, 1, 0] == RouteCalls(["first", "second"], ["takes first", "takes second"])
    assert {route: calls.unmatched for route, calls in routes.items()} == {
        (0, 1, 0): None,
        (0, 1, 5): "send",
        (1, 0, 0): "receive",
    }


def test_a_receive_from_any_source_has_no_sender_yet():
    receive = SimpleNamespace(op="recv", peer=None, tag=2)
    assert route_of(3, receive) == Route(UNKNOWN_RANK, 3, 2)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ({4: "ab", 2: "AB", 7: "ab"}, None),
        ({4: "ab", 2: "ab", 7: "ac"}, CollectiveMismatch(1, 7, "b", "c")),
        ({4: "ab", 7: "ab"}, CollectiveMismatch(0, 2, "a", None)),
        ({4: "a", 2: "ab", 7: "a"}, CollectiveMismatch(1, 2, None, "b")),
    ],
)
def test_members_are_compared_with_the_first_by_signature(calls, expected):
    assert collective_mismatch((4, 2, 7), calls, str.lower) == expected
