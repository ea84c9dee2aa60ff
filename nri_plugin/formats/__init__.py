"""Every format that is stored or published, as data alone. Old versions of each must stay readable."""
