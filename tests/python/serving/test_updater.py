"""Staging, failures, proof and drafts."""

import contextlib
import dataclasses
import logging
import os

import pytest
import torch

import rdmad
from rdmad._serving.engine import Engine
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, StartUp, parse
from rdmad._serving.updater import Updater
from tests.python.helpers import commit, raises, same
from tests.python.ranks import Ranks
from tests.python.serving.loaders import NEWEST, Half, Watched, checkpoint, cold, holds, parameter
from tests.system.helpers import eventually


def at(seed, rank=0):
    return cold(Half(rank), checkpoint(seed))


def test_a_failed_transfer_writes_nothing(trainer, updating, pair):  # WHOLE, case 35
    updater = updating(model := Half())
    commit(trainer, checkpoint(1))
    pair[1].kill()
    with raises(rdmad.UnavailableError, "'trainer'"):
        updater.install(Request(model="m", version=1))
    assert holds(model, Half())
    assert updater.is_whole


def test_a_stage_neither_waits_for_a_commit_nor_outlives_its_run(trainer, updating):
    updater, request = updating(model := Half()), Request(model="m", version=7)
    assert not updater.stage(request, wait=False)
    commit(trainer, checkpoint(1), version=7, run="died")
    assert updater.stage(request, wait=True)
    commit(trainer, checkpoint(2), version=7, run="resumed")
    assert updater.install(request).run == "resumed"
    assert holds(model, at(2))


def test_a_stage_does_not_wait_out_a_job_that_is_over(pair, trainer, updating, program):  # CURRENT
    earlier = program(pair[1])
    earlier("push(1, 3)")
    earlier.kill()
    eventually(lambda: pair[0].ctl("ls")["versions"][0]["over"])
    updater, request = updating(model := Half()), Request(model="m", version=3, timeout=100)
    with pytest.warns(rdmad.NextRunWarning):
        assert not updater.stage(request, wait=False)
    commit(trainer, checkpoint(2), version=3)
    assert updater.install(request).run == "@2"
    assert holds(model, at(2))


def test_experts_that_move_after_staging_are_staged_again(trainer, updating):  # WHOLE
    class Rebalanced(Watched):
        def layout(self):
            return self.model.rank

    updater = updating(Rebalanced(model := Half(0)))
    commit(trainer, checkpoint(1))
    updater.stage(NEWEST, wait=True)
    model.rank = 1
    updater.install(NEWEST)
    assert holds(model, at(1, rank=1))


class Failing(Engine):
    """Its next reloads fail once they have written."""

    failures = 0

    @contextlib.contextmanager
    def reloading(self):
        yield
        if self.failures > 0:
            self.failures -= 1
            raise MemoryError("no room")


def test_a_load_that_breaks_off_is_undone(trainer, updating):  # WHOLE
    updater = updating(engine := Failing(Half()))
    commit(trainer, checkpoint(1))
    updater.install(NEWEST)
    commit(trainer, checkpoint(2))
    engine.failures = 1
    with raises(rdmad.AbortedError, "no room", "version 1 is back"):
        updater.install(NEWEST)
    assert updater.is_whole
    assert holds(engine.model, at(1))
    with raises(rdmad.DeadlineExceededError, "serves version 1"):
        trainer.wait_installed("m", 2, timeout=0.3)


def test_a_model_that_cannot_be_put_back_is_no_reader_until_it_is_mended(trainer, updating):
    updater = updating(engine := Failing(Half()))
    commit(trainer, checkpoint(1))
    updater.install(NEWEST)
    trainer.wait_installed("m", 1, timeout=30)
    commit(trainer, checkpoint(2))
    engine.failures = 2
    with raises(rdmad.DataLossError, "no room", "partly written"):
        updater.install(NEWEST)
    assert (updater.is_whole, updater.serving) == (False, None)
    eventually(lambda: trainer.readers("m") == [])
    with raises(rdmad.FailedPreconditionError, "partial"):
        updater.install(dataclasses.replace(NEWEST, strict=False))
    updater.install(NEWEST)
    assert updater.is_whole
    assert holds(engine.model, at(2))
    trainer.wait_installed("m", 2, timeout=30)


class Damaging(Watched):
    """Its loader does all the work, and at times changes a bit behind the rehearsal's back."""

    is_damaging = False

    def destinations(self):
        return {}

    def kept_as_loaded(self):
        return self.slots()

    @contextlib.contextmanager
    def reloading(self):
        yield
        if self.is_damaging:
            self.is_damaging = False
            self.model.experts.view(torch.int16)[1, 2, 3] ^= 1


def test_the_first_install_is_verified_and_later_ones_on_request(trainer, updating):
    updater = updating(engine := Damaging(Half()))
    commit(trainer, checkpoint(1))
    engine.is_damaging = True
    with raises(rdmad.DataLossError, "['experts.weight'] differ"):
        updater.install(NEWEST)
    updater.install(NEWEST)

    commit(trainer, checkpoint(2))
    engine.is_damaging = True
    with raises(rdmad.AbortedError, "['experts.weight'] differ", "version 1 is back"):
        updater.install(dataclasses.replace(NEWEST, verify=True))
    assert holds(engine.model, at(1))
    engine.is_damaging = True
    assert updater.install(NEWEST).version == 2


def test_a_holder_that_has_gone_puts_off_the_proof_and_not_the_update(
    trainer, updating, pair, caplog
):
    updater = updating(model := Half())
    commit(trainer, checkpoint(1))
    updater.stage(NEWEST, wait=True)
    pair[1].kill()
    updater.install(NEWEST)
    assert holds(model, at(1))
    assert "could not be verified" in caplog.text


def test_a_version_with_the_last_ones_bytes_is_warned_of(trainer, updating, caplog):
    updater, warned = updating(Half()), []
    one_changed = checkpoint(2) | {"qkv.weight": checkpoint(3)["qkv.weight"]}
    for tensors in (checkpoint(1), checkpoint(2), checkpoint(2), one_changed, None):
        if tensors is not None:
            commit(trainer, tensors)
        caplog.clear()
        updater.install(NEWEST)
        warned += [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert len(warned) == 1
    assert warned[0].startswith("version 3 of model 'm' has the same bytes as version 2")


class Draft(torch.nn.Module):
    """It shares its target's vocabulary, of which its checkpoint has a copy of its own."""

    def __init__(self, target):
        super().__init__()
        self.vocabulary, self.own = target.vocabulary, parameter(32, 32)

    def load_weights(self, weights):
        for name, whole in weights:
            if name.startswith("mtp."):
                getattr(self, name.split(".")[1]).data.copy_(whole)


class DraftEngine(Engine):
    def borrowed(self):
        return ["vocabulary"]


def with_draft(*, is_in_targets_checkpoint):
    engine = Watched(Half())
    engine.draft = DraftEngine(Draft(engine.model))
    engine.draft.is_in_targets_checkpoint = is_in_targets_checkpoint
    return engine


def drafts_tensors(seed):
    return checkpoint(seed, shapes={"mtp.own.weight": (32, 32), "mtp.vocabulary.weight": (640,)})


def test_a_draft_in_the_checkpoint_comes_with_its_target(trainer, updating):
    updater = updating(engine := with_draft(is_in_targets_checkpoint=True))
    commit(trainer, checkpoint(1) | drafts_tensors(1))
    updater.install(NEWEST)
    assert holds(engine.model, at(1))
    assert same(engine.draft.model.own, drafts_tensors(1)["mtp.own.weight"])

    commit(trainer, checkpoint(2))
    with pytest.warns(rdmad.UsageWarning, match="the draft keeps its weights"):
        updater.install(NEWEST)
    assert holds(engine.model, at(2))


def test_a_draft_alone_leaves_what_it_shares(trainer, updating):  # CURRENT
    updater = updating(engine := with_draft(is_in_targets_checkpoint=False))
    commit(trainer, drafts_tensors(1))
    updater.install(dataclasses.replace(NEWEST, draft=True))
    assert same(engine.draft.model.own, drafts_tensors(1)["mtp.own.weight"])
    assert holds(engine.model, Half())
    with raises(rdmad.InvalidArgumentError, "no draft"):
        updating(Half()).install(dataclasses.replace(NEWEST, draft=True))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"folow": True}, "no option ['folow']"),
        ({"follow": "false"}, "with no quotes"),
        ({"in_flight": "wait"}, "'finish'"),
        ({"version": "7"}, "version"),
        ({"follow": True, "version": 7}, "only one"),
        ({"strict": False}, "nothing else would fill"),
    ],
)
def test_a_bad_option_is_named(options, phrase):
    with raises(rdmad.InvalidArgumentError, phrase):
        parse(StartUp, options)


def install_on_ranks(socket, is_rank_1_cut_off):
    rank = torch.distributed.get_rank()
    os.environ["RDMAD_SOCKET"] = socket + ("-absent" if is_rank_1_cut_off and rank == 1 else "")
    engine = Failing(Half(rank), torch.distributed.group.WORLD)
    with contextlib.closing(Updater(engine)) as updater:
        if not is_rank_1_cut_off:
            updater.install(Request(model="m", version=1))
            engine.failures = rank
        with pytest.raises(rdmad.Error) as caught:
            updater.install(NEWEST)
    assert holds(engine.model, Half(rank) if is_rank_1_cut_off else at(1, rank))
    return str(caught.value)


def test_if_one_rank_fails_all_keep_the_old_weights(client, daemon, tmp_path):  # WHOLE, case 39
    commit(client, checkpoint(1))
    commit(client, checkpoint(2))
    with Ranks(2, tmp_path / "store") as ranks:
        errors = ranks.run(install_on_ranks, str(daemon.socket), True)
        assert errors[0] == f"another rank of this replica failed: UnavailableError: {errors[1]}"
        errors = ranks.run(install_on_ranks, str(daemon.socket), False)
        assert all("no room" in error and "version 1 is back" in error for error in errors)


def agree_on_texts(lengths):
    own = "x" * lengths[torch.distributed.get_rank()]
    return list(map(len, agree([torch.distributed.group.WORLD], lambda: own)))


def test_ranks_exchange_results_of_any_size(tmp_path):
    with Ranks(2, tmp_path / "store") as ranks:
        for lengths in ([0, 9], [9, 5000], [5000, 5000], *([n, 1] for n in range(990, 1025))):
            assert ranks.run(agree_on_texts, lengths) == [lengths, lengths]


def install_after_one_has_staged(socket, dtype):
    rank, world = torch.distributed.get_rank(), torch.distributed.group.WORLD
    os.environ["RDMAD_SOCKET"] = socket
    engine = Engine(Half(rank).to(dtype))
    with contextlib.closing(Updater(engine)) as updater:
        if rank == 0:
            assert updater.stage(NEWEST, wait=True)
        engine.groups = (world,)
        version = updater.install(NEWEST).version
    assert holds(engine.model, cold(Half(rank).to(dtype), checkpoint(1)))
    return version


def test_pipeline_stages_that_have_staged_apart_install_together(client, daemon, tmp_path):
    commit(client, checkpoint(1))
    with Ranks(2, tmp_path / "store") as ranks:
        for dtype in (torch.bfloat16, torch.float16):  # Directly, and through the loader.
            assert ranks.run(install_after_one_has_staged, str(daemon.socket), dtype) == [1, 1]
