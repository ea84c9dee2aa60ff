"""The commands' view of a whole cluster, from the NodePlacements that its nodes publish."""
