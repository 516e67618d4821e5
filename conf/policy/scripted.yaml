name: scripted
