"""The paper's human study: is a briefly shown image real or generated?"""
