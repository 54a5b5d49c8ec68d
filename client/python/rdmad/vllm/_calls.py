"""Functions that the engine's core runs on its workers. Each takes the worker first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rdmad import _errors
from rdmad._serving.follower import State
from rdmad._serving.request import Request
from rdmad.vllm._lora import Adapters
from rdmad.vllm._rank import Rank
from rdmad.vllm._wrapping import attached


class Standing(NamedTuple):
    is_whole: bool
    version: int | None


def on_workers(executor: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Runs `function` on every worker, and returns the results or raises the first cause.

    Errors travel as values, because after an exception an executor may mix up later calls' answers.
    """
    outcomes = executor.collective_rpc(_catching, args=(function, *args))
    errors = [error for _, error in outcomes if error is not None]
    if errors:  # Prefer the cause to another rank's report of it.
        raise min(errors, key=lambda error: isinstance(error, _errors.AbortedError))
    return [result for result, _ in outcomes]


def _catching(worker: Any, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    try:
        return function(worker, *args), None
    except _errors.Error as error:
        return None, type(error)(*map(str, error.args))
    except Exception as error:  # It may not survive pickling.
        return None, RuntimeError(f"{type(error).__name__}: {error}")


def method(worker: Any, name: str, args: Any, kwargs: Any) -> Any:
    Rank.of_worker(worker)  # This tells the transfer engine about the draft.
    return getattr(worker, name)(*args, **kwargs)


def stage(worker: Any, options: dict[str, Any]) -> None:
    rank = Rank.of_worker(worker)
    if getattr(worker, "_weight_update_active", False):
        worker.weight_transfer_engine.stage(options, wait=True)
    else:
        rank.stage(options, wait=True)


def standing(worker: Any) -> Standing:
    updater = Rank.of_worker(worker).updater
    return Standing(updater.is_whole, updater.serving and updater.serving.version)


def end_session(worker: Any) -> None:
    """Ends vLLM's update. vLLM is not ready after any failed one, even one that wrote nothing."""
    if getattr(worker, "_weight_update_active", False):
        worker._end_weight_update(refresh=False)
    if standing(worker).is_whole:
        getattr(worker, "_incomplete_weight_updates", set()).clear()


def forget(worker: Any) -> None:
    Rank.of_worker(worker).updater.forget()


def before_sleep(worker: Any, is_following: bool, discards: bool) -> None:
    rank = Rank.of_worker(worker)
    if is_following:
        rank.follower.suspend()
    if discards:
        rank.updater.discard()


def has_news(worker: Any) -> bool:
    return Rank.of_worker(worker).follower.has_news()


def advance(worker: Any) -> State:
    return Rank.of_worker(worker).follower.advance()


def switch(worker: Any) -> None:
    if Rank.of_worker(worker).follower.switch() is None:
        raise _errors.AbortedError("the switch has failed")


def catch_up(worker: Any) -> None:
    Rank.of_worker(worker).follower.catch_up()


def reload_draft(worker: Any, request: Request) -> None:
    Rank.of_worker(worker).updater.start(request)


def add_lora(worker: Any, lora_request: Any) -> None:
    attached(Adapters, worker.model_runner.lora_manager).add(lora_request)


def drop_loras(worker: Any, numbers: list[int]) -> None:
    attached(Adapters, worker.model_runner.lora_manager).drop(numbers)
