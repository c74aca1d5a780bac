"""Shows what the compiler did: reports, pictures and listings. All are made on demand."""
