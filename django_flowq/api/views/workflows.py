"""The /workflows routes: start, list, read, stream, cancel and retry workflows."""

from django.http import HttpResponseBase

from django_flowq import validators
from django_flowq.api import pagination, workflow_parser
from django_flowq.api.pagination import ListQuery
from django_flowq.api.schemas import workflows
from django_flowq.api.streams import feeds, sse
from django_flowq.api.viewsets import FlowqViewSet, route
from django_flowq.exceptions import InvalidWorkflow
from django_flowq.models import Workflow
from django_flowq.workflows import sizing, start

# Clients may filter by "created". It matches nothing, because a workflow starts as running.
_validate_status = validators.build_choice_validator(*Workflow.Status.values, "created")


class Workflows(FlowqViewSet):
    @route("POST api/v1/workflows", "add_workflow", status=201, idempotent=True)
    def create_workflow(self, body: workflows.CreateWorkflowRequest) -> workflows.CreateWorkflowResponse:
        """Start a workflow. Repeating an idempotency key answers with the first one's id."""
        flow, tenant = (
            workflow_parser.parse_workflow(self.caller, body),
            self.caller.resolve_tenant(body.tenant_id),
        )
        try:
            workflow = start.start_workflow(
                flow, idempotency_key=self.get_idempotency_key(None), tenant=tenant
            )
        except InvalidWorkflow as error:
            # The Python parameter `after` is `depends_on` in the API.
            raise InvalidWorkflow(str(error).replace(": after: ", ": depends_on: ", 1)) from None
        return workflows.CreateWorkflowResponse(workflow.id)

    @route("GET api/v1/workflows", "view_workflow")
    def list_workflows(self, query: ListQuery) -> workflows.ListWorkflowsResponse:
        """List workflows, newest first."""
        pagination.reject_filters(query, "queue", "task_name", "replayed")
        rows = pagination.filter_rows(self.caller, Workflow, query, name_filters=())
        if query.status is not None:
            rows = rows.filter(status=_validate_status("status", query.status))
        page_rows, page = pagination.paginate(rows, query, sizing.measure_workflows)
        return workflows.ListWorkflowsResponse(workflows=workflows.serialize_workflows(page_rows), **page)

    @route("GET api/v1/workflows/{id}", "view_workflow")
    def get_workflow(self, id: str) -> workflows.Workflow:
        """Read a workflow, with its context and the definitions of its steps."""
        return workflows.serialize_workflows([self.caller.get_object(Workflow, id)])[0]

    @route("GET api/v1/workflows/{id}/steps", "view_workflow")
    def get_workflow_step_states(self, id: str) -> workflows.WorkflowStepStatesResponse:
        """Read how far each step is."""
        return workflows.WorkflowStepStatesResponse(
            workflows.serialize_events([self.caller.get_object(Workflow, id)])[0].steps
        )

    @route("GET api/v1/workflows/{id}/diagram", "view_workflow")
    def get_workflow_diagram(self, id: str) -> workflows.WorkflowDiagramResponse:
        """Draw a workflow in Mermaid."""
        return workflows.WorkflowDiagramResponse(self.caller.get_object(Workflow, id).mermaid(), "mermaid")

    @route(
        "GET api/v1/workflows/{id}/events",
        "view_workflow",
        stream_kind="workflow",
        response_content=(sse.MEDIA_TYPE, (workflows.WorkflowEvent, workflows.WatchedWorkflow)),
    )
    def stream_workflow_events(self, id: str) -> HttpResponseBase:
        """Follow a workflow: a `status` event for its state now, and for each change until it is final."""
        return sse.build_response(self.request._request, feeds.WORKFLOWS.subscribe(self.caller, id))

    @route("POST api/v1/workflows/{id}/cancel", "change_workflow", status=204)
    def cancel_workflow(self, id: str) -> None:
        """Stop a workflow and roll it back. A finished one stays as it is."""
        self.caller.get_object(Workflow, id).cancel("Cancelled over HTTP.")

    @route("POST api/v1/workflows/{id}/retry", "change_workflow", status=204, error_statuses=(409,))
    def retry_workflow(self, id: str, body: workflows.RetryWorkflowRequest) -> None:
        """Run again the steps that did not complete, or were rolled back."""
        self.caller.get_object(Workflow, id).retry(checkpoints=body.checkpoints)

    @route("POST api/v1/workflows/{id}/send", "change_workflow", error_statuses=(409,))
    def send_to_workflow(self, id: str, body: workflows.SendRequest) -> workflows.SendResponse:
        """Give a wait step its result, now or for when it starts."""
        return workflows.SendResponse(self.caller.get_object(Workflow, id).send(body.name, body.message))
