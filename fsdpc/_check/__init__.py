"""`python -m fsdpc check`: prove the values and measure the speed on the machine at hand.

The command never touches a card itself. It runs each of `stages` in fresh `processes`, each a
`worker`, so that whatever hangs or crashes there can be named and the check can go on.
"""
