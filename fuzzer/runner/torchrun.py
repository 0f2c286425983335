"""The variables with which torchrun starts the ranks of a script on one machine."""

import os
import re
import socket

from fuzzer.model.errors import InputError

FEWEST_RANKS = 2
_NOT_SET = re.compile(r"(KeyError: '|environment variable )(LOCAL_)?(RANK|WORLD_SIZE)\b")


def ranks_asked_for() -> int:
    """0 unless torchrun has started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0
    if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        raise InputError("torchrun has ranks on other machines; a script can be followed only with --nnodes 1")
    return int(os.environ["WORLD_SIZE"])


def is_later_rank() -> bool:
    """The first rank's command runs all of the script's, so that there is one verdict."""
    return bool(ranks_asked_for()) and os.environ["RANK"] != "0"


def is_missed(ending: str | None) -> bool:
    """Whether a script ended for lack of these variables."""
    return bool(_NOT_SET.search(ending or ""))


def variables_of_ranks(ranks: int) -> list[dict[str, str]]:
    """Without ranks, this process's own. A script may be run twice, so each run has a store of its own."""
    if not ranks:
        return [dict(os.environ)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "none", **os.environ}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
