#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
# Submit it with the environment activated. Every node must reach that environment, and the model or the hub.
# Each task must see all the GPUs of its node, as DeepEP maps its peers' memory: do not use --gpus-per-task.
# Rank 0 reads the input and writes the results. A job that is requeued goes on where it stopped.

srun jax-moe generate --model openai/gpt-oss-120b --coordinator-address auto \
    --input prompts.jsonl --output results.jsonl --resume
