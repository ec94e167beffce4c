import json

from tests.support.harness import clean_environment

TASK = json.dumps({"id": "theirs", "function": "echo", "args": [{"data": 7}], "needs": {"node": "a"}})


def test_a_service_works_from_add_until_revoke(agent):
    login = agent.add_service("cam", "--account=vision", "--allow=source")
    as_service = clean_environment(EDGESCHED_CREDENTIAL=login["credential"])
    ran = agent.cli("run", "-", "--json", input=TASK, env=as_service)  # found by mDNS, on loopback
    assert json.loads(ran.stdout)["outputs"][0]["data"] == 7
    assert json.loads(agent.cli("explain", "cam/theirs", "--json").stdout)["task"]["account"] == "vision"

    assert agent.cli("service", "add", "cam").returncode == 2
    assert "cannot add services" in agent.cli("service", "add", "more", env=as_service).stderr

    assert agent.cli("service", "revoke", "cam").returncode == 0
    assert "cam vision source revoked" in " ".join(agent.cli("service", "list").stdout.split())
    refused = agent.cli("status", "--peer", agent.address, env=as_service)
    assert (refused.returncode, "revoked" in refused.stderr) == (1, True)


def test_add_shows_a_subscribe_command_for_this_node(cli_site, agent):
    words = " ".join(agent.cli("service", "add", "door").stdout.replace("\\\n", "").split())
    password = words.partition("password: ")[2].split()[0]
    assert (
        f"mosquitto_sub -h 127.0.0.1 -p {cli_site.mqtt_port('a')} -u door -P {password} "
        "-t 'edgesched/v1/default/results/door/#'"
    ) in words
