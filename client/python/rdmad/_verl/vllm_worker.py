"""Combines rdmad's worker extension with verl's, because vLLM takes only one."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from rdmad.vllm import WorkerExtension


class Extension(WorkerExtension, vLLMColocateWorkerExtension):
    pass
