# Is this build of Culvert slower than the last? Put the two beside this file, and run
#   meshbench run two-builds.yaml --fail-on-miss
version: 1
name: two-builds
place: loopback
variants:
  - {id: old, plane: culvert, program: ./culvert-old}
  - {id: new, plane: culvert, program: ./culvert-new}
loads: [{id: flat-out, connections: 64}]
measures:
  - {id: cost, loads: [flat-out], figures: [requestsPerSecond, proxyCpuPerRequest],
     compare: [{figure: proxyCpuPerRequest, against: old, must: 1.05}]}
