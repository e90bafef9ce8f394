<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
<testsuite name="loadgen compare" tests="{{ cases.len() }}" failures="{{ self.count("failure") }}" errors="{{ self.count("error") }}" skipped="{{ self.count("skipped") }}">
{%- for case in cases %}
<testcase classname="{{ case.class }}" name="{{ case.name }}">
{%- if let Some(outcome) = case.outcome -%}
<{{ outcome }} message="{{ case.message }}"/>
{%- else -%}
<system-out>{{ case.message }}</system-out>
{%- endif -%}
</testcase>
{%- endfor %}
</testsuite>
</testsuites>

