"""Every version of every API, as a client without the rights and as one with just enough."""

import dataclasses
import sys

import pytest

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.describe_cluster import DescribeClusterRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.server.registry import APIS
from floodmark.server.requests.rules import ANYONE
from tests.integration.security.acls import planted
from tests.integration.security.acls.cases import CASES
from tests.integration.security.acls.conftest import dial, guarded_broker
from tests.integration.security.acls.scene import Absent, Scene, granted
from tests.integration.security.acls.test_fetching import inquire_in_vain, revoke_during_a_wait
from tests.integration.security.acls.test_sharing import store_in_vain
from tests.support import wait_until

BY_NAME = {api.name: api for api in APIS.values()}
OPEN_TO_ALL = {
    "ApiVersions": ApiVersionsRequest("walk", "1"),
    "DescribeCluster": DescribeClusterRequest(True),
    "SaslHandshake": SaslHandshakeRequest("PLAIN"),
    "SaslAuthenticate": SaslAuthenticateRequest(b""),
}
#: What a client needs in order to reach the brokers at all.
PUBLIC = {"brokers", "cluster_id", "controller_id", "api_keys", "error_message"}
PUBLIC |= {"supported_features", "finalized_features", "finalized_features_epoch"}
#: ShareFetch tells it to whoever may read the group.
PUBLIC |= {"acquisition_lock_timeout_ms"}
KEYS = {"name", "topic", "topic_id", "group_id", "transactional_id", "key", "user", "producer_id"}
KEYS |= {"index", "partition", "partition_index", "partition_id", "resource_type", "resource_name"}
KEYS |= {"allow_replication_factor_change", "entity_type", "entity_name", "topic_name"}
DENIALS = {code.name for code in ErrorCode if code.name.endswith("_AUTHORIZATION_FAILED")}

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.api}-{case.name}")


def leaves(message):
    """Each plain value at any depth that is neither public nor its field's default."""
    for field in dataclasses.fields(message):
        value = getattr(message, field.name)
        if field.name not in PUBLIC and value != field.default:
            for item in value if isinstance(value, list | tuple) else [value]:
                yield from leaves(item) if dataclasses.is_dataclass(item) else [(field.name, item)]


def errors_in(response):
    return [ErrorCode(v).name for name, v in leaves(response) if name.endswith("error_code")]


def data_in(response, request):
    asked = [value for _, value in leaves(request)]
    return [
        (name, value)
        for name, value in leaves(response)
        if value not in (None, -1, "", b"")
        and not name.endswith("error_code")
        and not (name in KEYS and value in asked)
    ]


def versions_of(case):
    return [version for version in BY_NAME[case.api].versions if version in case.versions]


def check_refused(case, admin, clients, lacking=None):
    """The clients have no rights or, with `lacking`, all but that one."""
    scene = Scene.fresh(admin)
    requests = {version: case.build(scene, version) for version in versions_of(case)}
    hidden = case.shows and case.shows(scene)
    with granted(admin, case.acls(scene, without=lacking) if lacking else []):
        before = scene.state()
        for version, request in requests.items():
            for client in clients:
                response = client.call(request, version)
                if not (hidden and lacking):
                    disclosed = data_in(response, request)
                    assert not disclosed, f"v{version}; a name that is only echoed belongs in KEYS"
                if hidden:
                    assert hidden not in repr(response) and repr(scene.known_id) not in repr(
                        response
                    ), version
                elif (case.api, version >= 3) != ("DescribeLogDirs", False):  # It has no field.
                    assert DENIALS >= set(errors_in(response)) != set(), version
        assert scene.state() == before


def check_all_refusals(case, admin, alice, *others):
    check_refused(case, admin, [alice, *others])
    for right in case.rights if len(case.rights) > 1 else ():
        check_refused(case, admin, [alice], right)


def test_every_advertised_version_is_walked(anonymous):
    advertised = anonymous.call(ApiVersionsRequest(), 0).api_keys
    assert {api.api_key for api in advertised} == set(APIS)
    walked = {(case.api, version) for case in CASES for version in versions_of(case)}
    served = {(name, version) for name, api in BY_NAME.items() for version in api.versions}
    assert {name for name, _ in served - walked} == set(OPEN_TO_ALL)
    assert {name for name, api in BY_NAME.items() if ANYONE in planted.rules_of(api)} == set(
        OPEN_TO_ALL
    )


@pytest.mark.parametrize("name", OPEN_TO_ALL)
def test_what_is_open_to_all_tells_only_how_to_connect(name, alice, anonymous):
    for version in BY_NAME[name].versions:
        for client in alice, anonymous:
            found = data_in(client.call(OPEN_TO_ALL[name], version), OPEN_TO_ALL[name])
            assert found in ([], [("cluster_authorized_operations", 0)])


@each_case
def test_without_the_rights_there_is_no_data_and_no_effect(case, admin, alice, anonymous):
    check_all_refusals(case, admin, alice, anonymous)


@each_case
def test_a_refusal_does_not_tell_whether_a_name_exists(case, admin, alice):
    scene = Scene.fresh(admin)
    absent = Absent(admin, scene.prefix)
    asked = [(case.build(absent, version), version) for version in versions_of(case)]
    before = [alice.call(*each) for each in asked]
    assert case.build(scene, versions_of(case)[0])
    assert [alice.call(*each) for each in asked] == before


@each_case
def test_with_just_the_rights_it_works(case, admin, alice):
    scene = None
    for version in versions_of(case):
        scene = scene if scene and not case.changes else Scene.fresh(admin)
        request = case.build(scene, version)
        shown = case.shows and case.shows(scene)
        before = case.changes and scene.state()
        with granted(admin, case.acls(scene)):
            response = alice.call(request, version)
        assert set(errors_in(response) or ["NONE"]) <= set(case.outcome.split("|")), version
        if shown:
            assert shown in repr(response) or repr(scene.known_id) in repr(response), version
        if case.changes:
            wait_until(lambda scene=scene, before=before: scene.state() != before)


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    program = sys.executable, planted.__file__
    with guarded_broker(tmp_path_factory.mktemp("forgetful"), program=program) as broker:
        yield broker


@pytest.mark.parametrize("name", sorted(BY_NAME.keys() - OPEN_TO_ALL.keys()))
def test_the_walk_fails_without_any_one_check(name, forgetful):
    for number in range(len(planted.checks(planted.rules_of(BY_NAME[name])))):
        with (
            dial(forgetful, "admin") as admin,
            dial(forgetful, "alice", client_id=str(number)) as alice,
            pytest.raises(AssertionError),
        ):
            for case in CASES:
                if case.api == name:
                    check_all_refusals(case, admin, alice)
            if name == "ListGroups":
                inquire_in_vain(alice)
            if name == "ShareAcknowledge":
                store_in_vain(alice)
            if name == "Fetch":
                revoke_during_a_wait(Scene.fresh(admin), alice)


def test_the_walk_passes_on_that_broker_with_every_check(forgetful):
    with dial(forgetful, "admin") as admin, dial(forgetful, "alice", client_id="99") as alice:
        for case in CASES:
            check_all_refusals(case, admin, alice)
        revoke_during_a_wait(Scene.fresh(admin), alice)
