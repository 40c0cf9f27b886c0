import gingham.keras

gingham.keras.install_backend()
