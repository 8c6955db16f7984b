"""Drives the admin through Django's test client: follows links, clicks buttons and submits forms."""

import re
from html import unescape
from html.parser import HTMLParser
from urllib.parse import urlencode, urljoin

from django.contrib.admin.models import LogEntry
from django.urls import reverse
from django.utils.html import strip_tags


def get_admin_url(model, page="changelist", *args, **query):
    page_url = reverse(f"admin:django_flowq_{model._meta.model_name}_{page}", args=args)
    return f"{page_url}?{urlencode(query)}" if query else page_url


def get_log_entries():
    return [(entry.object_id, entry.change_message) for entry in LogEntry.objects.order_by("id")]


class Page(HTMLParser):
    def __init__(self, client, response):
        super().__init__()
        self.client, self.response, self.status = client, response, response.status_code
        self.html, self.url = response.content.decode(), response.wsgi_request.get_full_path()
        self.tags = []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    @property
    def text(self):
        return " ".join(unescape(strip_tags(self.html.partition('id="content-start"')[2])).split())

    @property
    def row_ids(self):
        """The primary keys of the changelist's rows."""
        return [row.pk for row in self.response.context["cl"].result_list]

    @property
    def buttons(self):
        return re.findall(r'<button [^>]*form="flowq-post"[^>]*>([^<]*)', self.html)

    def click_link(self, link_text):
        page_url = re.search(rf'<a [^>]*?href="([^"]*)"[^>]*>[^<]*{re.escape(link_text)}', self.html)[1]
        return Console(self.client).get(urljoin(self.response.wsgi_request.path, unescape(page_url)))

    def click_button(self, label):
        button = re.search(rf'<button ([^>]*form="flowq-post"[^>]*)>{re.escape(label)}<', self.html)[1]
        attributes = {name: unescape(value) for name, value in re.findall(r'(\w+)="([^"]*)"', button)}
        button_data = {attributes["name"]: attributes["value"]} if "name" in attributes else {}
        page_url = urljoin(self.response.wsgi_request.path, attributes["formaction"])
        return Console(self.client).post(page_url, **self._get_hidden_fields("flowq-post"), **button_data)

    def submit(self, **submitted):
        return Console(self.client).post(self.url, **self._get_hidden_fields("flowq-form"), **submitted)

    def _get_hidden_fields(self, form_id):
        fields, is_inside = {}, False
        for tag, attributes in self.tags:
            if tag == "form":
                is_inside = attributes.get("id") == form_id
            elif is_inside and attributes.get("type") == "hidden":
                fields.setdefault(attributes["name"], []).append(attributes.get("value", ""))
        return fields


class Console:
    def __init__(self, client):
        self.client = client

    def get(self, page_url):
        return Page(self.client, self.client.get(page_url, follow=True))

    def post(self, page_url, /, **data):
        return Page(self.client, self.client.post(page_url, data, follow=True))

    def open_list(self, model, **query):
        return self.get(get_admin_url(model, **query))

    def open_detail(self, row):
        return self.get(get_admin_url(type(row), "change", row.pk))

    def run_action(self, action, rows, *, all_matching=False, **query):
        """Select `rows` in their changelist and run `action`."""
        return self.post(
            get_admin_url(type(rows[0]), **query),
            action=action,
            index=0,
            select_across=int(all_matching),
            _selected_action=[row.pk for row in rows],
        )
