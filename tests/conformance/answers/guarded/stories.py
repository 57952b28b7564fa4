"""Requests that are denied, whole or in part, and the APIs for logins, users and ACLs."""

from dataclasses import replace

from floodmark.protocol.messages import alter_user_scram_credentials as altering
from floodmark.protocol.messages import describe_user_scram_credentials as describing
from floodmark.protocol.messages import share_acknowledge
from floodmark.protocol.messages.add_partitions_to_txn import AddPartitionsToTxnTopic
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.create_acls import AclCreation, CreateAclsRequest
from floodmark.protocol.messages.delete_acls import DeleteAclsFilter, DeleteAclsRequest
from floodmark.protocol.messages.describe_acls import DescribeAclsRequest
from floodmark.protocol.messages.describe_cluster import DescribeClusterRequest
from floodmark.protocol.messages.fetch import FetchRequest
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataRequestTopic
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.server.auth.acls import AclFilter, Operation, PatternType, Permission, ResourceType
from floodmark.server.registry import APIS
from floodmark.server.requests.api import api_name
from tests.conformance.answers.comparison import Story, story
from tests.conformance.answers.guarded import tokens
from tests.integration.security.acls import cases
from tests.integration.security.acls.scene import Absent, acl, credential
from tests.integration.wire.driver import MIB, batch_of
from tests.support.security import password_of

TOPIC, CLUSTER, PREFIXED = ResourceType.TOPIC, ResourceType.CLUSTER, PatternType.PREFIXED
READ, DESCRIBE = Operation.READ, Operation.DESCRIBE

_VERSIONS = {api_name(api.request): api.versions for api in APIS.values()}
_ITEMS = (
    *("topics", "topic_data", "topic_names", "v3_and_below_topics", "resources", "groups"),
    *("groups_names", "group_ids", "coordinator_keys", "transactional_ids"),
)


def _joined(allowed, denied):
    lists = [name for name in _ITEMS if getattr(allowed, name, None)]
    return replace(allowed, **{n: [*getattr(allowed, n), *getattr(denied, n)] for n in lists})


def _story_of(case):
    versions = [version for version in _VERSIONS[case.api] if version in case.versions]
    label = case.name.replace("_", " ")

    def tell(talk):
        scene = talk.scene()
        requests = {version: case.build(scene, version) for version in versions}
        assert not case.shows or case.shows(scene)
        absent = Absent(talk.admin, talk.name("absent-"))
        with talk.holding([]):
            for version, request in requests.items():
                talk.ask_in(version, f"{label}, with no rights", request)
                talk.ask_in(version, f"{label}, of nothing", case.build(absent, version))
        for right in case.rights if len(case.rights) > 1 else ():
            with talk.holding(case.acls(scene, without=right)):
                for version, request in requests.items():
                    talk.ask_in(version, f"{label}, without {right}", request)
        last = versions[-1]
        request = requests[last]
        if not any(right.endswith("CLUSTER") for right in case.rights):
            request = _joined(request, case.build(talk.scene("b"), last))
        with talk.holding(case.acls(scene)):
            talk.ask_in(last, f"{label}, with rights to one scene", request)

    tell.__name__ = case.name
    return Story(tell, ())


def _on_cluster(*operations):
    return [acl(operation, CLUSTER, "kafka-cluster") for operation in operations]


@story()
def rights_to_the_whole_cluster(talk):
    """Each stands in for a right to every topic or group."""
    for operation, build, version in [
        (Operation.CREATE, cases.a_new_topic, 7),
        (Operation.DELETE, cases.a_deletion_by_id, 6),
        (Operation.CLUSTER_ACTION, cases.the_end_of_an_epoch, 4),
        (DESCRIBE, cases.all_groups, 5),
    ]:
        scene = talk.scene(operation.name)
        request = build(scene, version)
        assert scene.group
        with talk.holding(_on_cluster(operation)):
            talk.ask_in(version, f"with {operation.name} on the cluster", request)


@story()
def a_topic_that_may_only_be_described(talk):
    scene = talk.scene()
    absent = Absent(talk.admin, scene.new)
    builds = cases.a_deletion_by_name, cases.a_deletion_by_id
    requests = [build(each, 6) for build in builds for each in (scene, absent)]
    with talk.holding([acl(DESCRIBE, TOPIC, scene.prefix, pattern=PREFIXED)]):
        for number, request in enumerate(requests):
            talk.ask(f"deletion {number} with Describe alone", request)


@story()
def authorized_operations(talk):
    scene = talk.scene()
    group = cases.the_members_of_a_group(scene, 6)
    topic = MetadataRequest([MetadataRequestTopic(name=scene.topic)], False, True, True)
    rights = [acl(READ, ResourceType.GROUP, scene.group), acl(Operation.ALL, TOPIC, "*")]
    rights.append(acl(Operation.WRITE, TOPIC, scene.prefix, "*", pattern=PREFIXED, allow=False))
    for operation in Operation.CREATE, Operation.ALTER:
        case = f"authorized operations, with {operation.name} on the cluster"
        with talk.holding(rights + _on_cluster(operation)):
            talk.ask_in(10, case, topic)
            talk.ask(case, group)
            talk.ask(case, DescribeClusterRequest(True))


@story(FetchRequest)
def a_right_that_goes_during_a_session(talk):
    if talk.version(FetchRequest) not in (7, 12, 18):
        return
    scene = talk.scene()
    request = talk.admin.fetch_request(scene.topic, 1, session_epoch=0, max_bytes=MIB)
    right = [acl(READ, TOPIC, scene.topic)]
    with talk.holding(right):
        session_id = talk.ask("a session with the right", request).session_id
    for epoch, held in enumerate([[], [], right], 1):
        with talk.holding(held):
            again = FetchRequest(session_id=session_id, session_epoch=epoch, max_bytes=MIB)
            talk.ask(f"fetch {epoch} of a session whose right goes and returns", again)


@story()
def internal_topics(talk):
    scene = talk.scene()
    request = scene.add_request(1)
    request.v3_and_below_topics += [AddPartitionsToTxnTopic("__consumer_offsets", [0])]
    write = talk.admin.produce_request("__consumer_offsets", batch_of(b"x"))
    talk.ask_in(3, "an internal topic, as a super user", request, talk.admin)
    talk.ask_in(12, "an internal topic, as a super user", write, talk.admin)
    talk.ask_in(12, "an internal topic, with no rights", write)


@story(CreateAclsRequest, DescribeAclsRequest, DeleteAclsRequest)
def acls_and_filters(talk):
    user, name = talk.name("user"), talk.name("orders")
    good = [
        acl(READ, TOPIC, name, user),
        acl(READ, TOPIC, "*", user, "10.0.0.1", allow=False),
        acl(Operation.WRITE, TOPIC, name[:-3], user, pattern=PREFIXED),
        acl(Operation.ALL, ResourceType.GROUP, name, user),
    ]
    bad = [acl(READ, TOPIC, "", user), acl(READ, CLUSTER, "mine", user)]
    bad.append((TOPIC, name, PatternType.LITERAL, "no type", "*", READ, Permission.ALLOW))
    mine = AclFilter(principal=f"User:{user}")
    filters = {
        "a principal": mine,
        "all that match": mine._replace(resource_name=name, pattern_type=PatternType.MATCH),
        "a name": mine._replace(resource_type=TOPIC, resource_name=name),
        "prefixes": mine._replace(pattern_type=PREFIXED),
        "a host": mine._replace(host="10.0.0.1"),
        "an operation": mine._replace(operation=READ),
        "denials": mine._replace(permission=Permission.DENY),
        "nothing": mine._replace(resource_name="none"),
    }
    with talk.holding(_on_cluster(Operation.ALTER)):
        for case, acls in ("new ACLs", good), ("ACLs that exist, and bad ones", good + bad):
            talk.ask(case, CreateAclsRequest([AclCreation(*each) for each in acls]))
        talk.admin.settle()
        for case, each in filters.items():
            talk.ask(case, DescribeAclsRequest(*each))
        chosen = [filters[case] for case in ("a host", "an operation", "nothing")]
        talk.ask("filters that overlap", DeleteAclsRequest([DeleteAclsFilter(*f) for f in chosen]))
        talk.ask("the rest", DeleteAclsRequest([DeleteAclsFilter(*mine)]))


@story()
def users(talk):
    user, other = talk.name("user"), talk.name("other")
    good, Deletion = credential(user), altering.ScramCredentialDeletion

    def alter(case, deletions=(), upsertions=()):
        talk.ask(case, altering.AlterUserScramCredentialsRequest(deletions, upsertions))
        talk.admin.settle()

    def describe(case, *names):
        wanted = [describing.UserName(name) for name in names]
        talk.ask(case, describing.DescribeUserScramCredentialsRequest(wanted))

    with talk.holding(_on_cluster(Operation.ALTER)):
        alter("a new user", upsertions=[good])
        describe("a user, and one that does not exist", user, other)
        describe("a user twice", user, user)
        alter("too few iterations", upsertions=[replace(good, iterations=1)])
        alter("too many iterations", upsertions=[replace(good, iterations=100_000)])
        alter("an unknown mechanism", upsertions=[replace(good, mechanism=9)])
        alter("no name", upsertions=[replace(good, name="")])
        alter("two changes to one credential", [Deletion(user, 1)], [good])
        alter("a credential that does not exist", [Deletion(other, 1)])
        alter("a user's last credential", [Deletion(user, 1)])
        describe("a user that is gone", user)
        for case, odd in {
            "an empty salt": {"salt": b""},
            "a salt of 257 bytes": {"salt": bytes(257)},
            "an empty hash": {"salted_password": b""},
            "a short hash": {"salted_password": bytes(31)},
            "a long hash": {"salted_password": bytes(64)},
            "a name of 256 bytes": {"name": other.ljust(256, "x")},
        }.items():
            alter(f"a credential with {case}", upsertions=[replace(credential(other), **odd)])


@story(SaslHandshakeRequest, SaslAuthenticateRequest)
def logins(talk):
    handshake, authenticate = map(talk.version, (SaslHandshakeRequest, SaslAuthenticateRequest))
    plain = SaslHandshakeRequest("PLAIN")
    talk.ask_in(handshake, "a mechanism on offer", plain, talk.stranger())
    talk.ask_in(handshake, "another mechanism", SaslHandshakeRequest("GSSAPI"), talk.stranger())
    for case, password in ("a wrong password", "no"), ("the password", password_of("alice")):
        (stranger := talk.stranger()).call(plain, 1)
        token = SaslAuthenticateRequest(f"\0alice\0{password}".encode())
        talk.ask_in(authenticate, case, token, stranger)
    talk.ask_in(handshake, "a listener without SASL", plain, talk.admin)
    talk.ask_in(authenticate, "a listener without SASL", token, talk.admin)
    talk.ask_in(authenticate, "after the login", token)


@story()
def a_share_session_that_loses_its_rights(talk):
    scene = talk.scene()
    fetch = cases.a_job(scene, 2)
    batches = [share_acknowledge.AcknowledgementBatch(0, 0, [1])]
    partitions = [share_acknowledge.AcknowledgePartition(0, batches)]
    topics = [share_acknowledge.AcknowledgeTopic(scene.topic_id, partitions)]
    accept = share_acknowledge.ShareAcknowledgeRequest(scene.queue, scene.worker, 1, topics=topics)
    with talk.holding([acl(READ, ResourceType.GROUP, scene.queue)]):
        with talk.holding([acl(READ, TOPIC, scene.topic)]):
            talk.ask("a job", fetch)
        talk.admin.settle()
        talk.ask("an acceptance without the topic", accept)
        fetch.topics[0].partitions[0].acknowledgement_batches = batches
        talk.ask("an acceptance without the topic", replace(fetch, share_session_epoch=2))
    with talk.holding([]):
        talk.ask("an acceptance without the group", replace(accept, share_session_epoch=3))
    closing = replace(accept, share_session_epoch=-1, topics=[])
    talk.ask_in(2, "another principal's session", closing, talk.admin)


@story()
def versions_before_a_login(talk):
    talk.ask_in(4, "the APIs", ApiVersionsRequest("conformance", "1.0"), talk.stranger())


STORIES = [
    *map(_story_of, cases.CASES),
    *tokens.STORIES,
    *(value for value in list(globals().values()) if isinstance(value, Story)),
]
