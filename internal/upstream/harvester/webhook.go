package harvester

// QuotaDenial is in the refusal of Harvester's webhook when a namespace's quota
// has no room to start a VM.
const QuotaDenial = "insufficient resources due to resource quota"
