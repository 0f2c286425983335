"""What a finding says of a case that was not shrunk."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fuzzer.campaign.filing import Filer
from fuzzer.model.findings import Identity
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.routes import Route
from fuzzer.triage.faults import Failing
from oracles import Kind, Status
from tests.cases import relu_of_addmm

WRONG = Outcome(Status.FAILED, failure=Failure(Kind.VALUES, "differs"))


@pytest.mark.parametrize(("without_config", "needs"), [(WRONG, False), (Outcome(Status.PASSED), True)])
def test_a_default_pass_may_fail_only_with_the_cases_config(runner, tmp_path, without_config, needs):
    own = SimpleNamespace(catalog=runner.catalog, probe=lambda case, _: WRONG if case.config else without_config)
    failing = Failing(replace(relu_of_addmm(), config={"freezing": True}), WRONG, Route.TRACE, "remove_noop_ops")
    assert Filer(own, tmp_path, 0.0)._needs_config(Identity(Kind.VALUES, "remove_noop_ops"), failing, False) is needs
