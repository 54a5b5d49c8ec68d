"""Every row of docs/limits.md has a test."""

import re

import pytest

from tools.cluster import ROOT

DAEMON = "limits/test_daemon.py"
NODE = "limits/node_test.cc"
PLANNING = "limits/planning_test.cc"
QUEUES = "limits/queues_test.cc"

# By how the row begins.
TESTS = {
    "Shards that one rank": (DAEMON, "test_shards_aliases_and_their_bytes"),
    "One rank's layout": (NODE, "ADocumentEndsAtOneGibibyte"),
    "Dimensions of a tensor": (DAEMON, "test_dimensions"),
    "Elements of a tensor": (DAEMON, "test_elements"),
    "Ranks in a push": (DAEMON, "test_ranks"),
    "Boxes of a version": (PLANNING, "BoxesAreCountedBeforeRulesAreExpanded"),
    "Replicas in a version": (PLANNING, "ReplicasAreCountedBeforeTheyAreListed"),
    "Copies in one pull": (DAEMON, "test_copies"),
    "Steps to find which shards meet": (PLANNING, "ShardsThatNoIndexHelpsWithAreGivenUpOn"),
    "Steps to prove": (PLANNING, "AProofThatDestinationsDoNotOverlapEnds"),
    "Comparisons of FP8": (PLANNING, "ComparisonsOfScalesAreCountedBeforeAnyIsMade"),
    "Comparisons to find": (PLANNING, "ASearchOfOtherNodesCopiesEnds"),
    "Memory to work out": (DAEMON, "test_the_workspace"),
    "A safetensors header": (DAEMON, "test_a_safetensors_header"),
    "A tensor's name": (DAEMON, "test_a_tensors_name"),
    "A model's name": (DAEMON, "test_the_names_of_models_and_runs"),
    "The name of a namespace": (DAEMON, "test_other_names"),
    "A job's ID": (DAEMON, "test_a_jobs_id"),
    "Versions kept": (DAEMON, "test_kept_versions"),
    "Versions of a model that wait to commit": (DAEMON, "test_versions_that_wait_to_commit"),
    "Versions of a model that wait for the": (DAEMON, "test_versions_that_wait_for_the_store"),
    "Fenced runs": (DAEMON, "test_fenced_runs"),
    "Pins of a model": (DAEMON, "test_pins"),
    "Ranks in a group": (DAEMON, "test_ranks_of_a_group"),
    "Models with which": (NODE, "AProcessRemembersItsLatestModels"),
    "Clients of a daemon": (
        "system/test_descriptors.py",
        "test_client_4097_is_told_the_limit_under_the_usual_soft_limit",
    ),
    "Open stages": (DAEMON, "test_what_a_client_has_open"),
    "Nodes, and keys": (NODE, "TheBuiltInCatalogRefusesOnlyNewNodesAndKeys"),
    "A model's record in etcd": (DAEMON, "test_a_record_in_etcd"),
    "Ports of a peer": (NODE, "OnlyAPeersFirstPortsAreConsidered"),
    "Other nodes' leases": (NODE, "ANodeHasAtMost65536StreamsAndLeases"),
    "Pieces that one other node": (NODE, "OnePeersStreamsHaveAtMostAMillionPieces"),
    "`doctor --peer`": (DAEMON, "test_peer_tests"),
    "Timelines": (NODE, "TimelinesKeepTheLatestAndCountTheRest"),
    "A timeout": (NODE, "ALongerTimeoutIsCutToAYear"),
    "Calls in flight from one client": (
        DAEMON,
        "test_a_flood_of_calls_is_refused_and_holds_up_nobody_else",
    ),
    "Calls in flight from one peer": (NODE, "APeerThatFloodsLosesOnlyItsOwnNewWork"),
    "Calls in flight from all": (QUEUES, "FloodsLeaveRoomForModestCallers"),
    "Jobs that wait": (QUEUES, "AFullQueueRefusesNewWorkAndTakesCompletions"),
    "Layouts and metadata in transit": (
        NODE,
        "DocumentsInTransitShareALimitThatStalledOnesGiveBack",
    ),
}


def list_rows():
    page = (ROOT / "docs/limits.md").read_text()
    tables = re.findall(r"^\| What \| Limit \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [line.split("|")[1].strip() for table in tables for line in table.splitlines()]


def test_the_rows_and_the_tests_are_one_to_one():
    rows = list_rows()
    assert [row for row in rows if sum(map(row.startswith, TESTS)) != 1] == []
    assert len(rows) == len(TESTS)


@pytest.mark.parametrize(("file", "name"), TESTS.values())
def test_the_test_exists(file, name):
    source = (ROOT / "tests" / file).read_text()
    assert re.search(rf"^(def {name}\(|TEST\w*\(\w+,\s+{name}\))", source, re.MULTILINE)
