family: contribution
