"""An agent with a tool and a typed answer, by OpenAI's Agents SDK (pip install openai-agents).

Start `jax-moe serve openai/gpt-oss-20b`, and then run: python examples/agent.py [URL]
"""

import asyncio
import sys

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic import BaseModel


class Advice(BaseModel):
    city: str
    take_umbrella: bool


@function_tool
def weather(city: str) -> str:
    """The sky over a city now."""
    return {"Bergen": "rain", "Zürich": "clear"}.get(city, "unknown")


async def main(url: str) -> None:
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        served = await client.models.list()
        model = OpenAIResponsesModel(served.data[0].id, client)
        agent = Agent("Guide", instructions="Look up the weather.", model=model, tools=[weather], output_type=Advice)
        result = await Runner.run(agent, "Do I need an umbrella in Zürich?")
    print(repr(result.final_output))


set_tracing_disabled(True)  # Otherwise the SDK sends a trace of each run to OpenAI.
asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"))
