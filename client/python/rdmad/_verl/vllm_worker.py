"""vLLM takes one worker extension, and verl has its own."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from rdmad.vllm import WorkerExtension


class Extension(WorkerExtension, vLLMColocateWorkerExtension):
    pass
