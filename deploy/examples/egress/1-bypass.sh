#!/bin/sh
# Captures the pod's traffic, except that to the database's network.
exec culvert capture install --proxy-mark 1337 --exclude-outbound-cidrs 192.0.2.16/28
