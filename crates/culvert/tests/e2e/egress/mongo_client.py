"""Writes documents to MongoDB, and prints as JSON what a second connection reads back.

Usage: mongo_client.py NAME-SERVER ROOTS HOST COLLECTION < documents.json
"""

import json
import socket
import sys

import dns.resolver
import pymongo


def use_name_server(address):
    """The pod shares the machine's resolv.conf, whose servers it cannot reach."""
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers = [address]
    numeric = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        return numeric(resolver.resolve(host, "A")[0].address, *args, **kwargs)

    socket.getaddrinfo = getaddrinfo


def main():
    name_server, roots, host, collection = sys.argv[1:]
    use_name_server(name_server)

    def connect():
        return pymongo.MongoClient(host, tls=True, tlsCAFile=roots)

    with connect() as writer:
        writer.shop[collection].insert_many(json.load(sys.stdin))
    with connect() as reader:
        documents = list(reader.shop[collection].find().sort("_id"))
        source = reader.admin.command("whatsmyuri")["you"]
    json.dump({"documents": documents, "source": source}, sys.stdout)


if __name__ == "__main__":
    main()
