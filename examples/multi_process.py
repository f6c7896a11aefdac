"""One process for each GPU, each with its own prompts and its share of the experts.

By hand:              python examples/multi_process.py MODEL HOST:PORT RANKS RANK
Under SLURM or MPI:   srun python examples/multi_process.py MODEL
"""

import sys

import jax

import jax_moe

source, *job = sys.argv[1:]
mesh = jax_moe.distributed.initialize(*job[:1], *map(int, job[1:]))
llm = jax_moe.LLM(source, mesh=mesh, max_model_len=1024)

questions = [f"What is {number} times 7?" for number in range(4)][jax.process_index() :: mesh.size]
# Every process makes this call, even with no prompts: the others need its experts.
conversations = [[{"role": "user", "content": question}] for question in questions]
results = llm.chat(conversations, jax_moe.SamplingParams(max_tokens=32, temperature=0))
for question, result in zip(questions, results, strict=True):
    print(f"rank {jax.process_index()}: {question} {result.outputs[0].text!r}")
