# Made from the rules by `make manifests`.
affinity:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: false
  words: []
align:
  asksToBePinned: []
  required: [l3, numa, socket]
  requiredIfPinned: []
  takesList: false
  words: [auto, l3, numa, socket]
anti-affinity:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: false
  words: []
cpus:
  asksToBePinned: [exclusive, mixed, isolated]
  required: [exclusive, mixed, isolated]
  requiredIfPinned: []
  takesList: false
  words: [auto, exclusive, mixed, shared, isolated, untouched]
l3:
  asksToBePinned: [exclusive]
  required: [exclusive]
  requiredIfPinned: []
  takesList: false
  words: [shared, exclusive]
locality:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: false
  words: [auto, none]
memory:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: false
  words: [local, strict, any]
quiet:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: true
  words: [none, all, interrupts, balancing, c-states]
scope:
  asksToBePinned: []
  required: []
  requiredIfPinned: []
  takesList: false
  words: [container, pod]
smt:
  asksToBePinned: [whole-cores, single-thread]
  required: []
  requiredIfPinned: [whole-cores, single-thread]
  takesList: false
  words: [auto, whole-cores, single-thread]
spread:
  asksToBePinned: [numa, l3]
  required: []
  requiredIfPinned: []
  takesList: false
  words: [none, numa, l3]
