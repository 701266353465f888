import os
import subprocess
import sys

from tests.support.agent import eventually, running_agent


def test_generated_requests_get_documented_answers_and_no_server_error(folder, tmp_path):
    with running_agent(folder, command="demo", stdout=subprocess.DEVNULL) as agent:
        eventually(lambda: agent.value("moe_hook_up"))
        command = [
            sys.executable, "-m", "schemathesis.cli", "run", f"{agent.url}/api/v1/openapi.json",
            "--header", f"Authorization: Bearer {agent.token}", "--max-examples", "25", "--seed", "1",
            "--phases", "examples,coverage,fuzzing",
            "--checks", "not_a_server_error,status_code_conformance",
            "--checks", "content_type_conformance,response_schema_conformance",
        ]  # fmt: skip
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        assert agent.get("/api/v1/status").json()["problems"] == []
