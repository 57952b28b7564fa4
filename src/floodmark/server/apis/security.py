"""The APIs for ACLs and passwords, and the answers to SASL requests that come after the login."""

import logging
from collections import Counter

from floodmark.cluster.controller.administration import store_timeout
from floodmark.cluster.records import Acl
from floodmark.cluster.view import ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.alter_user_scram_credentials import (
    AlterUserScramCredentialsRequest,
    AlterUserScramCredentialsResponse,
    AlterUserScramCredentialsResult,
    ScramCredentialDeletion,
    ScramCredentialUpsertion,
)
from floodmark.protocol.messages.create_acls import (
    AclCreationResult,
    CreateAclsRequest,
    CreateAclsResponse,
)
from floodmark.protocol.messages.delete_acls import (
    DeleteAclsFilter,
    DeleteAclsFilterResult,
    DeleteAclsMatchingAcl,
    DeleteAclsRequest,
    DeleteAclsResponse,
)
from floodmark.protocol.messages.describe_acls import (
    AclDescription,
    DescribeAclsRequest,
    DescribeAclsResource,
    DescribeAclsResponse,
)
from floodmark.protocol.messages.describe_user_scram_credentials import (
    CredentialInfo,
    DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
    DescribeUserScramCredentialsResult,
)
from floodmark.protocol.messages.sasl_authenticate import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
)
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse
from floodmark.security.scram import MECHANISMS, Credential
from floodmark.server.apis.changes import apply_each, error_of
from floodmark.server.auth import acl_changes, users
from floodmark.server.auth.acls import AclFilter, Operation
from floodmark.server.network.long_work import LongWork
from floodmark.server.requests.api import Api
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import ANYONE, OnCluster, refuse_outright

logger = logging.getLogger(__name__)

Edit = ScramCredentialDeletion | ScramCredentialUpsertion


class DescribeAclsApi(Api):
    """The ACLs that a filter selects, by resource."""

    versions = range(1, 4)
    needs = OnCluster(Operation.DESCRIBE)

    view: ClusterView

    def handle(self, call: Call, request: DescribeAclsRequest) -> DescribeAclsResponse:
        try:
            _check_acls_are_on(call)
            found = acl_changes.select(self.view, _filter_of(request))
        except KafkaError as error:
            return DescribeAclsResponse(error_code=error.code, error_message=error.message)
        entries: dict[tuple[int, str, int], list[AclDescription]] = {}
        for acl in found:
            entries.setdefault((acl.resource_type, acl.resource_name, acl.pattern_type), []).append(
                AclDescription(acl.principal, acl.host, acl.operation, acl.permission)
            )
        resources = [DescribeAclsResource(*key, entries[key]) for key in sorted(entries)]
        return DescribeAclsResponse(resources=resources)


class CreateAclsApi(Api):
    """Each ACL is stored or refused alone."""

    versions = range(1, 4)
    needs = OnCluster(Operation.ALTER)

    view: ClusterView
    long_work: LongWork

    async def handle(self, call: Call, request: CreateAclsRequest) -> CreateAclsResponse:
        wanted = [
            Acl(
                c.resource_type,
                c.resource_name,
                c.resource_pattern_type,
                c.principal,
                c.host,
                c.operation,
                c.permission_type,
            )
            async for c in self.long_work.each(request.creations)
        ]
        try:
            _check_acls_are_on(call)
            async with store_timeout():
                problems = await acl_changes.create(self.view, wanted)
            logger.info("%r stored %d ACLs", call.session.principal, problems.count(None))
        except KafkaError as error:
            problems = [error] * len(wanted)
        results = [AclCreationResult(*error_of(p)) async for p in self.long_work.each(problems)]
        return CreateAclsResponse(results=results)


class DeleteAclsApi(Api):
    """Deletes what each filter selects, and says what that was."""

    versions = range(1, 4)
    needs = OnCluster(Operation.ALTER)

    view: ClusterView

    async def handle(self, call: Call, request: DeleteAclsRequest) -> DeleteAclsResponse:
        filters = [_filter_of(each) for each in request.filters]
        try:
            _check_acls_are_on(call)
            async with store_timeout():
                outcomes = await acl_changes.delete(self.view, filters)
            deleted = {acl for found in outcomes if isinstance(found, list) for acl in found}
            logger.info("%r deleted %d ACLs", call.session.principal, len(deleted))
        except KafkaError as error:
            outcomes = [error] * len(filters)
        return DeleteAclsResponse(filter_results=[_filter_result(outcome) for outcome in outcomes])


def _filter_result(outcome: list[Acl] | KafkaError) -> DeleteAclsFilterResult:
    if isinstance(outcome, KafkaError):
        return DeleteAclsFilterResult(outcome.code, outcome.message)
    matches = [
        DeleteAclsMatchingAcl(
            *(ErrorCode.NONE, None, acl.resource_type, acl.resource_name, acl.pattern_type),
            *(acl.principal, acl.host, acl.operation, acl.permission),
        )
        for acl in outcome
    ]
    return DeleteAclsFilterResult(ErrorCode.NONE, None, matches)


class DescribeUserScramCredentialsApi(Api):
    """Users and their mechanisms, and never a salt or a hash."""

    versions = range(0, 1)
    needs = OnCluster(Operation.DESCRIBE, refuse=refuse_outright)

    view: ClusterView
    long_work: LongWork

    async def handle(
        self, call: Call, request: DescribeUserScramCredentialsRequest
    ) -> DescribeUserScramCredentialsResponse:
        known = self.view.image.users
        mentions = Counter([user.name for user in request.users or ()] or sorted(known))

        def describe(name: str) -> DescribeUserScramCredentialsResult:
            code, reason, held = ErrorCode.NONE, None, []
            if mentions[name] > 1:
                code, reason = ErrorCode.DUPLICATE_RESOURCE, "The request names this user twice."
            elif name not in known:
                code, reason = ErrorCode.RESOURCE_NOT_FOUND, "There is no such user."
            else:
                stored = known[name].credentials
                held = [CredentialInfo(MECHANISMS[c.mechanism].code, c.iterations) for c in stored]
            return DescribeUserScramCredentialsResult(name, code, reason, held)

        results = [describe(name) async for name in self.long_work.each(mentions)]
        return DescribeUserScramCredentialsResponse(error_message=None, results=results)


def _refuse_users(
    call: Call, request: AlterUserScramCredentialsRequest, error: ErrorCode
) -> AlterUserScramCredentialsResponse:
    return AlterUserScramCredentialsResponse(
        results=[AlterUserScramCredentialsResult(name, error, None) for name in _by_user(request)]
    )


class AlterUserScramCredentialsApi(Api):
    """Sets and removes passwords, which clients send already salted."""

    versions = range(0, 1)
    needs = OnCluster(Operation.ALTER, refuse=_refuse_users)

    view: ClusterView
    long_work: LongWork

    async def handle(
        self, call: Call, request: AlterUserScramCredentialsRequest
    ) -> AlterUserScramCredentialsResponse:
        by_user = _by_user(request)

        async def change(name: str) -> None:
            await users.change_user(self.view, name, _changes(by_user[name]))

        outcomes = await apply_each(self.long_work, list(by_user), lambda name: name, change)
        results = [
            AlterUserScramCredentialsResult(n, *error_of(each))
            async for n, each in self.long_work.each(outcomes)
        ]
        return AlterUserScramCredentialsResponse(results=results)


def _by_user(request: AlterUserScramCredentialsRequest) -> dict[str, list[Edit]]:
    edits: list[Edit] = [*request.deletions, *request.upsertions]
    by_user: dict[str, list[Edit]] = {}
    for edit in edits:
        by_user.setdefault(edit.name, []).append(edit)
    return by_user


def _changes(edits: list[Edit]) -> users.Changes:
    changes: dict[str, Credential | None] = {}
    for edit in edits:
        mechanism = users.mechanism_of(edit.mechanism)
        if mechanism.name in changes:
            reason = "The request changes the same credential twice."
            raise KafkaError(ErrorCode.DUPLICATE_RESOURCE, reason)
        changes[mechanism.name] = (
            users.accept_credential(mechanism, edit.salted_password, edit.salt, edit.iterations)
            if isinstance(edit, ScramCredentialUpsertion)
            else None
        )
    return changes


class SaslHandshakeApi(Api):
    """Reached only where no login is to come. network/ serves every other handshake."""

    versions = range(0, 2)
    needs = ANYONE

    def handle(self, call: Call, request: SaslHandshakeRequest) -> SaslHandshakeResponse:
        return SaslHandshakeResponse(ErrorCode.ILLEGAL_SASL_STATE)


class SaslAuthenticateApi(Api):
    versions = range(0, 3)
    needs = ANYONE

    def handle(self, call: Call, request: SaslAuthenticateRequest) -> SaslAuthenticateResponse:
        reason = "This connection has logged in already, or its listener does not use SASL."
        return SaslAuthenticateResponse(ErrorCode.ILLEGAL_SASL_STATE, reason)


def _check_acls_are_on(call: Call) -> None:
    if not call.authorizer.is_on:
        reason = "ACLs are off. Start the brokers with authorizer.class.name=standard."
        raise KafkaError(ErrorCode.SECURITY_DISABLED, reason)


def _filter_of(given: DescribeAclsRequest | DeleteAclsFilter) -> AclFilter:
    return AclFilter(
        given.resource_type_filter,
        given.resource_name_filter,
        given.pattern_type_filter,
        given.principal_filter,
        given.host_filter,
        given.operation,
        given.permission_type,
    )
